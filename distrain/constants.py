"""Keys with a fixed meaning in configs, results and ``info``."""

BATCH_SIZE = "*batch_size"
NUM_SAMPLES = "num_samples"
BATCH_COUNT = "batch_count"
SCHEDULER_STEP = "scheduler_step"
