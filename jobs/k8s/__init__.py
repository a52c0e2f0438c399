"""Training jobs on Kubernetes, made of Kubernetes' own objects.

`spec` checks what the user asked for and `objects` turns it into plain dicts, which `hooks` may
alter and `yaml_text` prints. Only `cluster` talks to an API server; `status` reads what it
fetches, and `supervise` runs inside the pods of a parameter-server job.
"""
