"""Settings under `turns`."""

from covey.config.section import Section


class TurnsConfig(Section):
    pass
