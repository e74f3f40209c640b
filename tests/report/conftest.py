from tests.report.offline import offline_wandb  # noqa: F401
