"""Keys with a fixed meaning in configs, results and ``info``."""

BATCH_SIZE = "*batch_size"
NUM_SAMPLES = "num_samples"
BATCH_COUNT = "batch_count"
SCHEDULER_STEP = "scheduler_step"

CHECKPOINT_FILE = "checkpoint.pt"  # in a checkpoint folder of Ray Tune or Ray Train
