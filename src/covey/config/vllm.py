"""Settings under `vllm`."""

from covey.config.section import Section


class VllmConfig(Section):
    pass
