"""GRPO on questions about pictures, with a think-then-answer format (after open-r1-multimodal, LMMs-Lab 2025)."""

from covey.recipes.vision_r1.recipe import VisionR1

RECIPE = VisionR1()
