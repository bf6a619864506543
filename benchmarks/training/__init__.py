"""Training speed and memory: the subjects `race`, `overhead`, `scaling` and `soak`.

A workload (`workloads`) is a model with its data. A contestant (`contestants`, `candidates`,
`probes`) is a library with its settings. `measuring` trains one workload with one contestant on a
rank, and `runner` does that for a whole race. `lineups` and `gpu_races` say who races on CPU ranks
and on GPUs. Start with `race`.
"""
