"""The rule of docs/guides/zenflow.md, as a plain optimizer on whole tensors."""

import torch


class ZenFlowReference(torch.optim.Optimizer):
    """Takes the groups of an Adam or AdamW of torch. `select_interval` counts steps."""

    def __init__(
        self,
        adam,
        topk_ratio=0.1,
        select_interval=0,
        update_interval="auto",
        auto_ratio=0.99,
        full_warm_up_rounds=0,
        overlap_step=False,
    ):
        super().__init__(adam.param_groups, adam.defaults)
        self.ratio, self.every, self.interval = topk_ratio, select_interval, update_interval
        self.auto_ratio, self.warm_up, self.is_late = auto_ratio, full_warm_up_rounds, overlap_step
        self.intervals = []
        """The length of each round that has begun."""

    @torch.no_grad()
    def step(self):
        used = [(p, g) for g in self.param_groups for p in g["params"] if p.grad is not None]
        for param, _ in used:
            self._count_and_select(param)
        self._begin_rounds([param for param, _ in used])
        for param, group in used:
            state, one = self.state[param], torch.ones_like(param)
            selected = state["selected"]
            shrink, move = adam(state, group, param, selected, param.grad, one, group["lr"] * one)
            param.mul_(shrink).sub_(move)
            if not selected.all():
                self._take_turn(state, group, param)

    def _count_and_select(self, param):
        if not (state := self.state[param]):
            state.update({k: torch.zeros_like(param) for k in ("m", "v", "sum", "n", "rates")})
            state.update(step=0, turn=0, selected=torch.ones_like(param, dtype=torch.bool))
        state["step"] += 1
        shrink, move = state.pop("late", (1, 0))
        param.mul_(shrink).sub_(move)
        since = state["step"] - self.warm_up - 1
        is_due = since == 0 or (since > 0 and self.every and since % self.every == 0)
        if is_due and param.dim() > 1:
            scores = param.grad.double().abs().transpose(0, 1).flatten(1).sum(1).float().tolist()
            ranking = sorted(range(len(scores)), key=lambda c: -scores[c])
            state["selected"].zero_()[:, ranking[: max(1, int(len(scores) * self.ratio))]] = True
            state["sum"][state["selected"]] = 0

    def _begin_rounds(self, params):
        beginning, needs = [], []
        for param in params:
            state, size = self.state[param], param.grad.double().abs()
            if state["turn"] == 0 and not (selected := state["selected"]).all():
                beginning.append(state)
                needs.append(float(size[selected].mean() / size[~selected].mean()))
        if not beginning:
            return
        if (interval := self.interval) == "auto":
            enough = max(1, int(self.auto_ratio * len(needs)))
            lengths = (n for n in range(1, 8) if sum(need <= n for need in needs) >= enough)
            interval = next(lengths, 8)
        self.intervals.append(interval)
        for state in beginning:
            state["interval"] = interval

    def _take_turn(self, state, group, param):
        turn, interval, others = state["turn"], state["interval"], ~state["selected"]
        state["sum"] += param.grad * others
        state["n"] += 1
        state["rates"] += group["lr"]
        period = param.shape[1] - param.shape[1] // 4
        in_memory = torch.arange(param.numel()).as_strided(param.shape, param.stride())
        stripe = in_memory // param.stride(1) % period
        due = (period * turn // interval <= stripe) & (stripe < period * (turn + 1) // interval)
        summed = state["sum"], state["n"], state["rates"]
        shrink, move = adam(state, group, param, due & others, *summed)
        for tensor in summed:
            tensor[due] = 0
        if self.is_late:
            state["late"] = shrink, move
        else:
            param.mul_(shrink).sub_(move)
        state["turn"] = (turn + 1) % interval


def adam(state, group, weights, where, summed, n, rates):
    """Advance the moments by n steps `where`. Return the weights' factor, and what they lose."""
    (beta1, beta2), t, decay = group["betas"], state["step"], group["weight_decay"]
    grad, shrink = -summed if group["maximize"] else summed, 1 - rates * decay
    if not group["decoupled_weight_decay"]:
        grad, shrink = grad + n * decay * weights, 1.0
    grad, n = grad.double() / n.sqrt(), n.double()
    m = beta1**n * state["m"] + (1 - beta1**n) * grad
    v = beta2**n * state["v"] + (1 - beta2**n) * grad.square()
    direction = m / (1 - beta1**t) / ((v / (1 - beta2**t)).sqrt() + group["eps"])
    state["m"], state["v"] = m.where(where, state["m"]), v.where(where, state["v"])
    return torch.where(where, shrink, 1.0), torch.where(where, rates / n**0.25 * direction, 0.0)
