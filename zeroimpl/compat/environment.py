"""What `accelerate launch` asks of DeepSpeed's launcher, even on one node."""

import os

DEEPSPEED_ENVIRONMENT_NAME = os.environ.get("DS_ENV_FILE", ".deepspeed_env")
"""The file of variables that the ranks on other nodes are to get."""
