"""An OpenAI-compatible server on the one loop, described in docs/server.md.

A body passes `guard`, is parsed by `protocol` and becomes a `job` in `intake`. The `worker` thread
decodes all jobs together, and `answer` sends each one's deltas in the shapes of `replies`.
"""
