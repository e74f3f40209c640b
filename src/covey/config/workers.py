"""Settings under `reward_workers`."""

from covey.config.section import Section


class WorkersConfig(Section):
    pass
