"""Training on several processes: all-reduce, parameter servers, and launching them.

`allreduce` and `ps` are the two strategies, and `launch` starts their processes. `cluster` says
where the processes are, `peering` on what terms they meet, and `network` connects them. `group`
holds all-reduce's collectives, which `watchdog` keeps from waiting for ever.
"""
