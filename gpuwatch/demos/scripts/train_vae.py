"""A VAE is wrapped in DataParallel but trained through model.module.encode and decode."""

import torch
from torch import nn


class Vae(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.Sequential(nn.Conv2d(3, 8, 4, 2, 1), nn.ReLU(), nn.Flatten())
        self.mean = nn.Linear(8 * 8 * 8, 16)
        self.up = nn.Sequential(nn.Linear(16, 3 * 16 * 16), nn.Sigmoid())

    def encode(self, images):
        return self.mean(self.down(images))

    def decode(self, code):
        return self.up(code).view(-1, 3, 16, 16)

    def forward(self, images):
        return self.decode(self.encode(images))


model = nn.DataParallel(Vae()).cuda()
optimizer = torch.optim.Adam(model.parameters())
for _ in range(20):
    images = torch.rand(16, 3, 16, 16).cuda()
    code = model.module.encode(images)
    restored = model.module.decode(code)
    loss = nn.functional.mse_loss(restored, images)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
