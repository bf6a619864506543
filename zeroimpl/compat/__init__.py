"""DeepSpeed's spellings of the API. This room only translates."""
