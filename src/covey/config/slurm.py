"""Settings under `slurm`."""

from covey.config.section import Section


class SlurmConfig(Section):
    pass
