"""Six plain fp32 training loops, as people write them.

Each `setup` defines `model`, `optimizer` and `loader`. Its `body` is the inside of `for batch in loader:`.
Datasets hold a whole number of batches, so that the expert recipe compiles once.
"""

from typing import NamedTuple


class PlainLoop(NamedTuple):
    """`forward` is the part of the body that computes `loss`, and `update` is the rest."""

    setup: str
    forward: str
    update: str = "optimizer.zero_grad()\nloss.backward()\noptimizer.step()\ntotal_loss += loss.item()"


IMPORTS = """
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset
torch.manual_seed(0)
total_loss = 0.0
"""
_CLASSIFY = "x, y = batch\nloss = F.cross_entropy(model(x.to(device)), y.to(device))"

LOOPS = {
    "cnn": PlainLoop(
        """
from torchvision.models import resnet18

class AugmentedImages(Dataset):
    def __init__(self, count):
        self.pixels = torch.randint(256, (count, 3, 40, 40), dtype=torch.uint8)
        self.labels = torch.randint(10, (count,)).tolist()

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        top, left, flip = torch.randint(8, (3,)).tolist()
        image = self.pixels[index, :, top : top + 32, left : left + 32]
        return ((image.flip(2) if flip % 2 else image) / 255 - 0.5) / 0.25, self.labels[index]

model = resnet18(num_classes=10)
model.conv1, model.maxpool = nn.Conv2d(3, 64, 3, padding=1, bias=False), nn.Identity()
model.to(device)
optimizer = torch.optim.SGD(model.parameters(), 0.02, momentum=0.9, weight_decay=5e-4)
loader = DataLoader(AugmentedImages(128 * 100), 128, shuffle=True)
""",
        _CLASSIFY,
    ),
    "vit": PlainLoop(
        """
from torchvision.models import VisionTransformer

model = VisionTransformer(224, 16, 12, 6, 384, 1536, num_classes=100).to(device)
nn.init.normal_(model.heads.head.weight, std=0.02)
optimizer = torch.optim.AdamW(model.parameters(), 3e-4, weight_decay=0.05)
data = TensorDataset(torch.randn(32 * 40, 3, 224, 224), torch.randint(100, (32 * 40,)))
loader = DataLoader(data, 32, shuffle=True)
""",
        _CLASSIFY,
    ),
    "lora": PlainLoop(
        """
from peft import LoraConfig, get_peft_model
from transformers import LlamaConfig, LlamaForCausalLM

config = LlamaConfig(
    vocab_size=32_000, hidden_size=1024, intermediate_size=2816, num_hidden_layers=12, num_attention_heads=16
)
with torch.device(device):
    model = LlamaForCausalLM(config)
model = get_peft_model(model, LoraConfig(r=16, lora_dropout=0.05, target_modules=["q_proj", "v_proj"]))
optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 2e-4)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 10_000)
loader = DataLoader([{"input_ids": row} for row in torch.randint(32_000, (4 * 24, 512))], 4, shuffle=True)
""",
        'tokens = batch["input_ids"].to(device)\nloss = model(input_ids=tokens, labels=tokens).loss',
        "loss.backward()\nnn.utils.clip_grad_norm_(model.parameters(), 1.0)\noptimizer.step()\n"
        "scheduler.step()\noptimizer.zero_grad()\ntotal_loss += loss.item()",
    ),
    "unet": PlainLoop(
        """
def create_double_conv(in_channels, out_channels):
    return nn.Sequential(
        nn.Conv2d(in_channels, out_channels, 3, padding=1), nn.BatchNorm2d(out_channels), nn.ReLU(True),
        nn.Conv2d(out_channels, out_channels, 3, padding=1), nn.BatchNorm2d(out_channels), nn.ReLU(True),
    )

class UNet(nn.Module):
    def __init__(self, widths=(32, 64, 128, 256)):
        super().__init__()
        self.down = nn.ModuleList(map(create_double_conv, (3, *widths[:-1]), widths))
        self.up = nn.ModuleList(nn.ConvTranspose2d(2 * width, width, 2, 2) for width in widths[-2::-1])
        self.merge = nn.ModuleList(create_double_conv(2 * width, width) for width in widths[-2::-1])
        self.head = nn.Conv2d(widths[0], 1, 1)

    def forward(self, x):
        skips = []
        for block in self.down[:-1]:
            skips.append(x := block(x))
            x = F.max_pool2d(x, 2)
        x = self.down[-1](x)
        for up, merge in zip(self.up, self.merge):
            x = merge(torch.cat([skips.pop(), up(x)], 1))
        return self.head(x)

model = UNet().to(device)
optimizer = torch.optim.Adam(model.parameters(), 1e-3)
images = torch.randn(16 * 50, 3, 128, 128)
loader = DataLoader(TensorDataset(images, (images[:, :1] > 0).float()), 16, shuffle=True)
""",
        "x, mask = batch\nloss = F.binary_cross_entropy_with_logits(model(x.to(device)), mask.to(device))",
    ),
    "lstm": PlainLoop(
        """
class SentimentModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(20_000, 128)
        self.lstm = nn.LSTM(128, 256, 2, batch_first=True, dropout=0.2, bidirectional=True)
        self.classifier = nn.Linear(512, 2)

    def forward(self, tokens):
        states, _ = self.lstm(self.embedding(tokens))
        return self.classifier(states.mean(1))

model = SentimentModel().to(device)
optimizer = torch.optim.Adam(model.parameters(), 1e-3)
data = TensorDataset(torch.randint(20_000, (64 * 120, 100)), torch.randint(2, (64 * 120,)))
loader = DataLoader(data, 64, shuffle=True)
""",
        _CLASSIFY,
        "optimizer.zero_grad()\nloss.backward()\nnn.utils.clip_grad_norm_(model.parameters(), 5.0)\n"
        "optimizer.step()\ntotal_loss += loss.item()",
    ),
    "mlp": PlainLoop(
        """
model = nn.Sequential(
    nn.Flatten(), nn.Linear(784, 512), nn.ReLU(), nn.Dropout(0.2), nn.Linear(512, 256), nn.ReLU(),
    nn.Linear(256, 10),
).to(device)
optimizer = torch.optim.Adam(model.parameters(), 1e-3)
data = TensorDataset(torch.rand(128 * 400, 1, 28, 28), torch.randint(10, (128 * 400,)))
loader = DataLoader(data, 128, shuffle=True)
""",
        _CLASSIFY,
    ),
}
