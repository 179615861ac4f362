"""Keys with a fixed meaning in configs, results and ``info``."""

import signal

BATCH_SIZE = "*batch_size"
NUM_SAMPLES = "num_samples"
BATCH_COUNT = "batch_count"
SCHEDULER_STEP = "scheduler_step"
SCHEDULER_STEP_BATCH, SCHEDULER_STEP_EPOCH, SCHEDULER_STEP_MANUAL = "batch", "epoch", "manual"
NUM_STEPS = "__num_steps__"
USE_FP16 = "__use_fp16__"

CHECKPOINT_FILE = "checkpoint.pt"  # in a checkpoint folder of Ray Tune or Ray Train

# Those on which `fit` saves and ends. A scheduler may send them to every process of a job.
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP)
