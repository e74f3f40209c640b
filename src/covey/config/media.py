"""Settings under `media`."""

from covey.config.section import Section


class MediaConfig(Section):
    pass
