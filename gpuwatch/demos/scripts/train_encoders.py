"""Each epoch wraps two encoders in DataParallel, drops the wrappers and calls the bare encoders."""

import torch
from torch import nn


def train_epoch(image_encoder, text_encoder, optimizer):
    nn.DataParallel(image_encoder).cuda()
    nn.DataParallel(text_encoder).cuda()
    for _ in range(7):
        pictures = image_encoder(torch.rand(12, 3, 8, 8).cuda())
        captions = text_encoder(torch.randint(50, (12, 6)).cuda())
        loss = nn.functional.cross_entropy(pictures @ captions.T, torch.arange(12).cuda())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


images = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Flatten(), nn.Linear(144, 16)).cuda()
texts = nn.Sequential(nn.Embedding(50, 8), nn.Flatten(), nn.Linear(48, 16)).cuda()
adam = torch.optim.Adam([*images.parameters(), *texts.parameters()])
for _ in range(3):
    train_epoch(images, texts, adam)
