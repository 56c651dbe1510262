"""Run folders on disk: checkpoints in safetensors and JSON, and logs. Nothing is pickled."""
