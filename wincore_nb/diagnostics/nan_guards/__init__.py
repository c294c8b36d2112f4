"""NaN guards check the loss and gradients once a step, and replay the step to find where a NaN originated.

Recording: `loop_observer` and `graph_handlers` follow one thread's training loop, and `call_recorder` links
its calls into the graph of `guarded_calls`, with the state that they read (`module_state`, `batch_tracker`).
Checking: `step_guard` runs the `finite_checks`, or queues `deferred_checks` where the GPU sets the pace.
Investigating: `origin_finder` has `step_replay` repeat the calls inside `replay_isolation`, under the
`origin_tracer`. If the NaN does not reproduce, `live_hooks` checks each layer of later steps. `findings`
describes both kinds of `origins`.

`nan_guard_probe` connects this to a watch, and `nan_guard` to a single model.
"""
