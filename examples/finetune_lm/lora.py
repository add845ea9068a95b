"""The same fine-tune with LoRA: the base model is frozen, and small adapters are trained."""

from collections.abc import Callable
from pathlib import Path

import torch
from lm import LanguageModel
from peft import LoraConfig, get_peft_model


class LoraModel(LanguageModel):
    def __init__(self, name: str, rank: int, alpha: float, dropout: float, modules: list[str]) -> None:
        super().__init__(name)
        # GPT-2's layers store their weights transposed. peft corrects this setting for models that don't.
        config = LoraConfig(r=rank, lora_alpha=alpha, lora_dropout=dropout, target_modules=modules, fan_in_fan_out=True)
        self.model = get_peft_model(self.model, config)

    def optimizers(self, make: Callable[..., torch.optim.Optimizer]) -> torch.optim.Optimizer:
        return make(param for param in self.parameters() if param.requires_grad)

    def export(self, folder: Path) -> None:
        """A plain model with the adapters merged in, and in `adapter/` those alone, for peft."""
        self.model.save_pretrained(folder / "adapter")
        # Merged into a bf16 base, much of what the adapters have learnt would be rounded away.
        self.model = self.model.float().merge_and_unload()
        super().export(folder)
