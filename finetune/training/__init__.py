"""A training run. Start reading at `job.run_job`, which calls the other modules in this order.

inputs              load the tokenizer, the data and the model
identity, resume    fingerprint them, and decide whether to start, resume or refuse
setup               choose precision, sharding, kernels and micro-batch size, and warm up
loop, step          run the steps; `throughput` and `samples` add to what is recorded
checkpoint_manager  decide when to save a checkpoint, and when to stop early
exporter            save the trained model

`stored` opens a run's model or checkpoint afterwards. `format_1` supports the oldest runs.
"""
