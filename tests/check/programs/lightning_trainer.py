"""lightning_trainer.py PRECISION: fit, save a checkpoint, and resume from it."""

import sys
import tempfile

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Regressor(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.1), nn.Linear(8, 1))

    def training_step(self, batch):
        prediction = self.net(batch[0])
        assert prediction.is_cuda
        assert (prediction.element_size() == 2) == ("16" in sys.argv[1])
        loss = nn.functional.mse_loss(prediction, batch[1])
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


data = TensorDataset(torch.randn(32, 4), torch.randn(32, 1))
loader = DataLoader(data, batch_size=8, pin_memory=True)
with tempfile.TemporaryDirectory() as folder:
    options = {"accelerator": "gpu", "devices": 1, "precision": sys.argv[1], "logger": False}
    first = lightning.Trainer(max_epochs=1, default_root_dir=folder, gradient_clip_val=1, **options)
    first.fit(Regressor(), loader)
    second = lightning.Trainer(max_epochs=2, default_root_dir=folder, **options)
    second.fit(Regressor(), loader, ckpt_path=first.checkpoint_callback.best_model_path)
    assert second.global_step == 8
