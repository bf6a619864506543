"""Reading safetensors files in parts, and writing their headers."""
