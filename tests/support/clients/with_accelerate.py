"""An ordinary Accelerate loop. Its launcher's variables say whether it uses DeepSpeed."""

import argparse

import accelerate
import torch
import transformers

parser = argparse.ArgumentParser()
parser.add_argument("model")
parser.add_argument("--batch", type=int, default=2)
parser.add_argument("--save")
parser.add_argument("--resume")
options = parser.parse_args()

accelerate.PartialState(cpu=True)
accelerator = accelerate.Accelerator(
    gradient_accumulation_steps=2, step_scheduler_with_optimizer=False
)
model = transformers.AutoModelForCausalLM.from_pretrained(options.model)
rows = torch.randint(model.config.vocab_size, (32, 11), generator=torch.Generator().manual_seed(0))
loader = torch.utils.data.DataLoader(rows, options.batch)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2, eps=1e-3, weight_decay=0.1)
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.7)
model, optimizer, loader, scheduler = accelerator.prepare(model, optimizer, loader, scheduler)

if options.resume:
    accelerator.load_state(options.resume)
    loader = accelerator.skip_first_batches(loader, 4)
history = []
for number, batch in enumerate(loader, start=1):
    with accelerator.accumulate(model):
        loss = model(batch, labels=batch).loss
        accelerator.backward(loss)
        history.append({"loss": accelerator.reduce(loss.detach(), "mean").item()})
        if accelerator.sync_gradients:
            norm = accelerator.clip_grad_norm_(model.parameters(), 1.0)
            history[-1]["grad_norm"] = float(norm)
        optimizer.step()
        optimizer.zero_grad()
        if accelerator.sync_gradients:
            scheduler.step()
    if options.save and number == 4:
        accelerator.save_state(options.save)
