"""Settings under `report`."""

from covey.config.section import Section


class ReportConfig(Section):
    pass
