"""Writes a seeded random program for `program_runs`.

Each line is tried in plain PyTorch as it is written, so most programs run there to their end.

In a template, `{new}` is a new variable, `{t}` and `{u}` are any tensors, `{m}` and `{n}` are
square matrices, `{r}` is a vector, `{g}` and `{h}` require grad, `{p}` is a parameter, `{v}` is not
a weight, `{d}` may be written to in the line's grad mode, and `{k}` is a small number.
"""

import operator
import random
import string

import torch
from program_runs import WIDTH, Run


def lines(text):
    return [line.strip() for line in text.strip().splitlines()]


def assignments(text):
    return [f"{{new}} = {line}" for line in lines(text)]


SOURCES = assignments("""
    noise({k}, WIDTH, WIDTH)
    noise({k}, WIDTH, WIDTH).requires_grad_()
    noise({k}, WIDTH)
    noise({k})[0]
    front(noise({k}, WIDTH, WIDTH))
    front({m})
    {p} * 1
    {p}.detach()
    {p}.data
    {p}.grad
    body.state_dict()['linear.weight']
    body.state_dict()['batch_norm.running_mean']
""")
CALLS = assignments("""
    body({m})
    body(front({m}), 'residual')
    body({m}, 'residual')
    body({m}, 'batch_norm')
    body({m}, 'attention')
    body({m}, 'lstm')
    body({m}, 'gru')
    body({m}, 'lookup', ids)
    body({m}, 'average')
    body({m}, 'large')[WIDTH : 2 * WIDTH]
    body({m}, 'large').view(MANY, WIDTH, WIDTH).mean(0)
""") + lines("""
    {new}, {other} = body({m}, 'chained')
    {new}, {other} = body({m}, 'separate')
""")
OFFLOADED_CALLS = assignments("""
    body.linear({m})
    body.norm({m})
    body.batch_norm({m})
    body.table(ids)
    body.gru({m}, {r}[None])[0]
    body.lstm({m})[1][1][0]
    body.lstm(nn.utils.rnn.pack_sequence([{m}[:4], {n}[:2]]))[0].data
    checkpoint(body, {m}, 'residual', use_reentrant=False)
    checkpoint(body.linear, {m}, use_reentrant=False)
    copy.deepcopy(body.linear)({m})
""")
VIEWS = assignments("""
    {m}.t()
    {m}.mT
    {m}[{k}]
    {m}[:, {k}]
    {t}[1:]
    {t}[..., ::2]
    {t}[None]
    {t}[...]
    {t}.squeeze()
    {t}.view(-1)
    {t}.view_as({u})
    {m}.diagonal()
    {m}.unbind(1)[{k}]
    {m}.chunk(2)[1]
    {m}.split([2, 4], 1)[1]
    {m}.narrow(1, 1, 3)
    {m}.movedim(0, 1)
    {m}.unflatten(1, (2, 3)).permute(1, 0, 2)
    {m}[ids[0]]
    {r}.expand(WIDTH, WIDTH)
    {r}.expand_as({m})
    {t}.type_as({u})
    {r}.unfold(0, 2, 2)
    {m}.as_strided((WIDTH,), (1,))
    {t}.detach()
    {t}.data
    {t}.detach().view(torch.int32).view(torch.float32)
    torch.view_as_real(torch.view_as_complex({m}.view(-1, 2)))
    torch.view_as_complex({m}.view(-1, 2)).conj().imag
    {t}.reshape(-1)
    {t}.flatten()
    {t}.contiguous()
    {t}.float()
    {t}.to({u})
    F.dropout({t}, 0.5, training=False)
    F.dropout({t}, 0.0)
""")
COMPUTATIONS = assignments("""
    {t} + {u}
    {t} * {u}
    {m} - {r}
    {m} @ {n}
    {m} @ {r}
    {m}.view(2, 3, WIDTH).transpose(0, 1) @ {n}
    2 * {t} ** 2 + -{u}
    {t}.abs().add(1).rsqrt()
    {t}.clamp(max={u})
    {t}.to(torch.float64).to({u})
    {t}.to(copy=True)
    {m}[[1, 0]]
    torch.addmm({r}, {m}, {n}, beta=0.5)
    {t}.sin()
    {t}.sigmoid()
    {t}.clone()
    {t}.cpu().clone()
    {t}.sum()
    {m}.mean(0)
    {m}.max(1).values
    {m}.sort(0).values
    {m}.cumsum(1)
    {m}.softmax(-1)
    {m}[ids]
    {t}[{t} > 0]
    {t}.double().cos().float()
    {t}.bfloat16().float()
    {t} / 2 + {u}.mean().item()
    {m}.masked_fill({n} > 0, 0.5)
    torch.where({m} > 0, {n}, {r})
    torch.cat([{m}[:2], {n}[2:]])
    torch.stack([{t}.sum(), {u}.mean()])
    torch.einsum('ij,kj->ik', {m}, {n})
    torch.zeros_like({t})
    {t}.new_ones(WIDTH, WIDTH)
    torch.tensor([{t}.detach().sum(), {u}.detach().mean()])
    torch._foreach_mul([{t}, {u}], 0.5)[1]
    copy.deepcopy({t}.detach())
    ({m}.repeat(MANY, 1) * {r}).view(MANY, WIDTH, WIDTH)[{k}]
    (noise({k}, MANY, WIDTH) @ {m})[:WIDTH]
    {m} * noise({k}, MANY, WIDTH).mean(0)
    {t} + torch.randn_like({t})
    torch.bernoulli({t}.detach().sigmoid().nan_to_num())
""")
LAYERS = assignments("""
    F.linear({m}, {n}, {r})
    F.embedding(ids, {m})
    F.embedding(ids, {m}.detach(), max_norm=1.0)
    F.layer_norm({m}, (WIDTH,), {r}, body.norm.bias)
    F.rms_norm({m}, (WIDTH,), {r})
    F.group_norm({m}[None], 2, body.norm.weight, {r})[0]
    F.instance_norm({m}[None], weight={r})[0]
    F.batch_norm({m} * 1, body.batch_norm.running_mean, body.batch_norm.running_var, training=True)
    F.batch_norm({m} * 1, {r}.detach(), torch.ones(WIDTH), body.norm.bias * 1, training=True)
    F.batch_norm({m}, {r}.detach(), body.batch_norm.running_var)
    F.normalize({m})
    F.gelu({t})
    F.cross_entropy({m}, ids)
    F.conv1d({m}, {n}[..., None])
    F.scaled_dot_product_attention({m}[None, None], {n}[None, None], {m}[None, None])[0, 0]
    F.scaled_dot_product_attention({m}[None], {m}[None], {n}[None], is_causal=True)[0]
    F.scaled_dot_product_attention(*[{m}[None, None]] * 3, attn_mask={n}, scale=0.3)[0, 0]
    F.scaled_dot_product_attention(*[{m}[None, None]] * 3, attn_mask={n} > 0)[0, 0]
    F.scaled_dot_product_attention({m}.view(1, 2, 3, -1), *[{n}[None, None]] * 2, enable_gqa=True)
    torch.rnn_tanh({m}[:, None], {r}[None, None], [{n}, {n}], False, 1, 0.0, True, False, False)[0]
    torch.gru_cell({m}, {n}, {m}.repeat(3, 1), {n}.repeat(3, 1))
    torch.lstm_cell({m}, ({n}, {m}), {m}.repeat(4, 1), {n}.repeat(4, 1))[1]
    attend({m}, {n}, {r})
    F.dropout({t}, 1.0)
""")
WRITES = lines("""
    {d}.add_({u})
    {d}.mul_(0.5)
    {d}.zero_()
    {d}.copy_({u})
    {d}.tanh_()
    {d}.clamp_(-0.5, 0.5)
    {d}.fill_({u}.sum())
    {d}.addcmul_({t}, {u}, value=0.1)
    {d}.masked_fill_({d} > 0, 0.25)
    {d}.index_add_(0, ids, {u})
    {d}.index_copy_(0, ids[:3], {u}[:3] * 1)
    {d}.lerp_({u}, 0.25)
    {d}.addcdiv_({t}, {u}.abs() + 1)
    {d}.normal_()
    {d}.uniform_(generator=torch.Generator().manual_seed({k}))
    {d}.bernoulli_(0.5)
    {d}[{k}] = 1.5
    {d}[1:3] = {u}[:2]
    {d}[{d} < 0] = 0.5
    {d}[ids[:3]] += 1
    {d}[0].sub_({u}[1])
    {new} = {d}.relu_()
    {new} = F.silu({d}, inplace=True)
    {new} = F.dropout({d}, 1.0, inplace=True)
    {new} = {d}; {new} += {u}
    torch.add({t}.expand_as({d}) * 1, 1, out={d})
    torch.mm({m} * 1, {n} * 1, out={d}.view(WIDTH, WIDTH))
    {new} = {t}.new_empty(0); torch.sin({u}, out={new})
    torch._foreach_add_([{d}, {t}.data], 0.25)
    nn.init.orthogonal_({m})
    nn.init.trunc_normal_({t})
    {v}.t_()
    {v}.unsqueeze_(0)
    {v}.detach_()
    {v}.requires_grad_()
    {t}.data.mul_(0.9)
    {t}.data[0] = 0.1
    {t}.data.copy_({u})
    {p}.data -= 0.1 * {p}.grad
    {p}.grad.mul_(0.5)
    {p}.grad = None
    {p}.grad = torch.ones_like({p})
    {p}.grad = noise({k}, *{p}.shape)
""")
# Many of these are refused, since a local and a remote tensor cannot share memory.
SHARING = lines("""
    {v}.data = {u}.data
    {v}.data = {v}.data * 2
    {p}.data = {p}.data * 0.5
    {p}.data = noise({k}, *{p}.shape)
    {p}.data = {u}.detach().view_as({p})
    {p}.grad = {u}.detach()
    {v}.set_({u})
    {v}.detach().numpy()[...] = 0.5
""")
GRADIENTS = lines("""
    weighed({g}).backward(retain_graph=True)
    weighed({g}).backward(retain_graph=True)
    (weighed({g}) + {t}.square().mean()).backward(retain_graph=True)
    {g}.backward(torch.ones_like({g}), retain_graph=True)
    {g}.sum().backward()
    weighed({g}).backward(inputs=[{p}], retain_graph=True)
    see(torch.autograd.grad(weighed({g}), [{h}, {p}], retain_graph=True, allow_unused=True))
    {new} = torch.autograd.grad(weighed({g}), {h}, retain_graph=True)[0].clone()
    {g}.retain_grad()
    watch({g}, lambda gradient: None)
    watch({g}, torch.neg)
    watch({g}, lambda gradient: gradient.clamp(-0.1, 0.1))
    watch({p}, lambda gradient: gradient * noise({k}, *gradient.shape))
    {p}.register_post_accumulate_grad_hook(lambda weight: weight.grad.mul_(0.5) is None or None)
    body.register_forward_pre_hook(lambda _, args: (args[0] * 0.5, *args[1:]))
    body.register_forward_hook(lambda _, args, output: see(output))
""")
OFFLOADED_GRADIENTS = lines("""
    {new} = torch.autograd.grad(weighed({g}.square()), {h}, create_graph=True)[0].clone()
    body.linear.register_forward_hook(lambda _, args, output: output * noise({k}, WIDTH))
    body.norm.register_full_backward_hook(lambda _, inputs, outputs: see(outputs))
""")
TRAINING = lines("""
    optimizer.zero_grad(); weighed(body(front({m}.detach()), {way})).backward(); optimizer.step()
    weighed(body(front({m}.detach()), {way})).backward()
    optimizer.step()
    optimizer.zero_grad()
    optimizer.zero_grad(set_to_none=False)
    see(nn.utils.clip_grad_norm_(parameters(), 0.5))
    nn.utils.clip_grad_value_(parameters(), 0.5)
    optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    body.load_state_dict({{name: x * 1 for name, x in body.state_dict().items()}})
    {p}.requires_grad_(not {p}.requires_grad)
    body.train(not body.training)
""")
OPTIMIZERS = lines("""
    SGD(parameters(), 0.05)
    SGD(parameters(), 0.05, momentum=0.9, foreach=True)
    AdamW(parameters(), 0.05, eps=1e-3)
    Adam(parameters(), 0.05, eps=1e-3, fused=True)
""")
READS = lines("""
    see({t})
    see({t}.tolist())
    see({t}.sum().item())
    see(bool(({t} > 0).any()))
    see({t}.detach().numpy().tolist())
    see(format({t}.detach().sum(), '.3f'))
    see(torch.equal({t}, {u}))
    see({t}.is_leaf, {t}.is_contiguous())
    str({t})
""")
DROPOUT = [
    f"see(is_sound_dropout(lambda x: {call}, {{m}}))"
    for call in lines("""
        F.dropout(x, 0.5)
        F.dropout(x * 1, 0.5, inplace=True)
        F.dropout1d(x.view(-1, 1), 0.5)
        checkpoint(F.dropout, x, use_reentrant=False)
        F.scaled_dot_product_attention(*[x.detach()[None, None]] * 2, x[None, None], dropout_p=0.5)
    """)
]
ERRORS = lines("""
    skipping("weighed(body({m}.detach(), 'lookup', bad_ids)).backward(); optimizer.step()")
    skipping("{m}[bad_ids].tolist()")
    skipping("str({m}[bad_ids])")
    skipping("body.norm.weight[bad_ids]; body.linear.bias.data.add_(1).tolist()")
    skipping("F.cross_entropy({m}, bad_ids).item()")
    skipping("F.embedding(bad_ids, {m}).sum().item()")
""")
# With how often each is chosen. Two calls share a session, unless an op comes between them.
OFFLOADS = {
    "offload()": 10,
    "offload(as_accelerator=True)": 4,
    "offload(as_accelerator=True, fetch_outputs=False)": 1,
    "offload(fetch_outputs=False)": 2,
    "offload(synchronous=True)": 1,
    "offload('front'); offload()": 3,
    "offload('front'); front.bias.tolist(), front.bias * 2; offload()": 2,
}
RECALLS = ("recall()", "recall()", "recall(); recall('front')", "recall('front'); recall()")
MODES = (
    "with torch.no_grad(): {}",
    "with torch.inference_mode(): {}",
    "with torch.autocast('cpu', cache_enabled=False): {}",
    "with torch.inference_mode(), torch.autocast('cpu'): {}",
)

_PARAMETERS = lines("""
    body.linear.weight
    body.linear.weight
    body.linear.bias
    body.norm.weight
    body.batch_norm.weight
    body.table.weight
    front.weight
""")
_WAYS = ("'residual'", "'batch_norm'", "'attention'", "'lstm'", "'gru'", "'average'")


class Writer:
    def __init__(self, seed, is_offloaded):
        self.random, self.is_offloaded = random.Random(seed), is_offloaded
        self.program, self.run = [], Run().__enter__()
        self._is_remote, self._has_stale_graph, self._variable_count = False, False, 0
        # With grad off, calls take another route, so some programs run mostly that way.
        self._share_of_modes = self.random.choice((0.2, 0.3, 0.3, 0.85))
        self._kinds = [
            (SOURCES, 8),
            (CALLS + OFFLOADED_CALLS * is_offloaded, 16),
            (VIEWS, 14),
            (COMPUTATIONS, 10),
            (LAYERS, 10),
            (WRITES, 18),
            (SHARING, 1),
            (GRADIENTS + OFFLOADED_GRADIENTS * is_offloaded, 18),
            (TRAINING, 7),
            (READS, 5),
            (DROPOUT, 1),
            (ERRORS, 2),
        ]

    def write(self):
        self.add(f"optimizer = torch.optim.{self.random.choice(OPTIMIZERS)}")
        length = self.random.randint(8, 28)
        if self.is_offloaded and self.random.random() < 0.8:
            self.move()
        self.add(self.fill(self.random.choice(SOURCES[:2])))
        while len(self.program) < length:
            if self.is_offloaded and self.random.random() < (0.03 if self._is_remote else 0.3):
                self.move()
            elif (line := self.next_line()) and not self.add(line) and self.random.random() < 0.02:
                return [*self.program, line]  # What plain PyTorch rejects must not pass remotely.
        if self.random.random() < 0.03:
            line = self.fill("fail_unseen({t})")
            place = self.random.randint(2, len(self.program))
            line = "fail_unseen(body.linear.bias)" if place < len(self.program) else line
            self.program.insert(place, self.random.choice((line, f"in_thread({line!r})")))
        if self._is_remote and self.random.random() < 0.5:
            self.add("recall()")
        return self.program

    def add(self, line):
        """Returns whether plain PyTorch takes the line."""
        try:
            self.run.execute(line)
            # This raises for a gradient that is None, and for a view that autograd has given up.
            for variable in self.run.variables().values():
                _ = variable.grad_fn
        except Exception:
            self.run = Run().__enter__()  # The line may have had a part of its effect.
            for each in self.program:
                self.run.execute(each)
            return False
        self.program.append(line)
        return True

    def move(self):
        # As after a move to a GPU and back, a view from before both moves no longer follows.
        has_old_views = self._is_remote and self._has_stale_graph
        # A view that was made with grad off comes back as a leaf, and would get a gradient.
        variables = self.run.variables().values()
        has_old_views |= any(x._is_view() and x.is_leaf and x.requires_grad for x in variables)
        if has_old_views or self.random.random() < (0.6 if self._is_remote else 0.85):
            # A write to an old view is noticed at the next read, if that view is still alive.
            self.add("see(body.norm.bias); forget()" if self._has_stale_graph else "forget()")
            self._has_stale_graph = False
        else:
            self._has_stale_graph |= bool(self.run.variables())
        if self._is_remote:
            self.add(self.random.choice(RECALLS))
        else:
            self.add(self.random.choices(*zip(*OFFLOADS.items(), strict=True))[0])
        self._is_remote = not self._is_remote

    def next_line(self):
        (templates,) = self.random.choices(*zip(*self._kinds, strict=True))
        chance = self.random.random()
        if templates in (COMPUTATIONS, LAYERS) and chance > 0.95:
            pure = [each for each in COMPUTATIONS if "rand" not in each and "bernoulli" not in each]
            # Autograd orders its sums by a count that each thread keeps.
            both = [self.fill(MODES[0].format(each)) for each in self.random.sample(pure, 2)]
            return all(both) and f"together{tuple(both)!r}"
        mode = None
        if templates not in (GRADIENTS, DROPOUT, ERRORS) and chance < self._share_of_modes:
            mode = self.random.choices(MODES, (10, 6, 2, 1))[0]
        template = self.random.choice(templates)
        if "backward" in template:
            # The backward of an accelerator's whole call does not follow autocast.
            is_whole = "as_accelerator" in "".join(self.program)
            mode = MODES[2] if chance < 0.05 and not is_whole else None
        # A move ends a graph, and a backward through it raises. But one for chosen inputs never
        # reaches that graph, and a view that has been recalled gives its base no history.
        chooses_inputs = "inputs=" in template or "autograd.grad" in template
        if self._has_stale_graph and chooses_inputs:
            return None
        # A served call is one node, so a pass for any of its parameters runs all that follows it:
        # hooks, and nodes that have no derivative.
        shows_extra_nodes = any(word in "".join(self.program) for word in ("watch(", ".set_("))
        if chooses_inputs and shows_extra_nodes and not self.is_offloaded:
            return None
        if self._has_stale_graph and templates is WRITES:
            mode = MODES[0]
        if not (line := self.fill(template, is_grad_enabled=mode in (None, MODES[2]))):
            return None
        line = mode.format(line) if mode else line
        return f"in_thread({line!r})" if self.random.random() < 0.06 else line

    def fill(self, template, is_grad_enabled=True):
        """None if the program has no tensor that fits."""
        variables = self.run.variables()
        names = [*_PARAMETERS, "body.batch_norm.running_mean.data"]
        weights = {x: operator.attrgetter(x.partition(".")[2])(self._owner(x)) for x in names}
        tests = {
            "t": torch.is_tensor,
            "u": torch.is_tensor,
            "v": torch.is_tensor,
            "m": lambda x: x.shape == (WIDTH, WIDTH),
            "n": lambda x: x.shape == (WIDTH, WIDTH),
            "r": lambda x: x.shape == (WIDTH,),
            "g": lambda x: x.requires_grad,
            "h": lambda x: x.requires_grad,
            "d": lambda x: not (is_grad_enabled and x.is_leaf and x.requires_grad),
        }
        values = {"k": self.random.randrange(WIDTH), "p": self.random.choice(_PARAMETERS)}
        values["way"] = self.random.choice(_WAYS)
        for _, field, _, _ in string.Formatter().parse(template):
            if field is None or field in values:
                continue
            if field in ("new", "other"):
                self._variable_count += 1
                values[field] = f"v{self._variable_count}"
                continue
            fitting = [name for name, x in variables.items() if tests[field](x)]
            if field != "v" and (not fitting or self.random.random() < 0.25):
                fitting = [name for name, x in weights.items() if tests[field](x)]
            if not fitting:
                return None
            # The latest variables are the likeliest, so that lines build on each other.
            values[field] = self.random.choice(fitting[-self.random.choice((2, 4, 99)) :])
        return template.format(**values)

    def _owner(self, name):
        return self.run.names[name.partition(".")[0]]
