"""The native sampler, and the interventions that steer it."""
