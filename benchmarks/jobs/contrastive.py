"""Contrastive losses, ranking and retrieval."""

import math

import torch
import torch.nn.functional as F

import lazyein as le

from .job import Draw, Spellings, by_formula, job

SHARPNESS = 10.0


def _embeddings(draw: Draw, n: int, d: int) -> torch.Tensor:
    return draw.normal(n, d, scale=d**-0.5)


@job("Contrastive loss both ways, with backward")
def _(draw: Draw) -> Spellings:
    n = draw.size(4096)
    a, b, labels = draw.learned(_embeddings(draw, n, 256)), draw.learned(_embeddings(draw, n, 256)), torch.arange(n)

    def by_cross_entropy(logits):
        return F.cross_entropy(logits, labels) + F.cross_entropy(logits.T, labels)

    def by_logsumexp(logits):
        return (logits.logsumexp(0) + logits.logsumexp(1) - 2 * logits.diagonal()).mean()

    def by_log_softmax(logits):
        return -(logits.log_softmax(0) + logits.log_softmax(1)).diagonal().mean()

    return Spellings(
        lambda: by_cross_entropy(SHARPNESS * a @ b.T),
        {
            "cross_entropy": lambda: by_cross_entropy(SHARPNESS * (le.lazify(a) @ le.lazify(b).T)),
            "logsumexp": lambda: by_logsumexp(le.ein(lambda i, j: SHARPNESS * (a[i] * b[j]).sum())),
            "log_softmax": lambda: by_log_softmax(le.ein(lambda i, j: torch.dot(a[i], b[j]) / (1 / SHARPNESS))),
        },
    )


@job("Contrastive loss without its diagonal, with backward")
def _(draw: Draw) -> Spellings:
    n = draw.size(4096)
    z, partners = draw.learned(draw.normal(n, 128)), torch.arange(n).roll(n // 2)

    def plain() -> torch.Tensor:
        unit = F.normalize(z)
        return F.cross_entropy((SHARPNESS * unit @ unit.T).fill_diagonal_(-math.inf), partners)

    def by_cosine(i: torch.Tensor, j: torch.Tensor) -> torch.Tensor:
        return torch.where(i != j, SHARPNESS * F.cosine_similarity(z[i], z[j], 0), -math.inf)

    def masked() -> le.LazyTensor:
        unit = le.lazify(F.normalize(z))
        return F.cross_entropy((SHARPNESS * unit @ unit.T).masked_fill(le.eye(n) > 0, -math.inf), partners)

    def by_ratio() -> le.LazyTensor:
        unit = F.normalize(z)
        similar = le.ein(lambda i, j: torch.exp(SHARPNESS * (unit[i] @ unit[j])) * (i != j))
        return -(similar[torch.arange(n), partners] / similar.sum(1)).log().mean()

    return Spellings(
        plain,
        {"cosine_similarity": lambda: F.cross_entropy(le.ein(by_cosine), partners), "mask": masked, "ratio": by_ratio},
    )


@job("Sigmoid loss, with backward")
def _(draw: Draw) -> Spellings:
    n = draw.size(4096)
    a, b, bias = draw.learned(_embeddings(draw, n, 64)), draw.learned(_embeddings(draw, n, 64)), -5.0

    def logits() -> le.LazyTensor:
        return le.ein(lambda i, j: SHARPNESS * (a[i] @ b[j]) + bias)

    eye = torch.eye(n, dtype=draw.dtype)
    return Spellings(
        lambda r: F.binary_cross_entropy_with_logits(SHARPNESS * a[r] @ b.T + bias, eye[r], reduction="none").sum(1),
        {
            "logsigmoid": lambda: -F.logsigmoid((2 * le.eye(n) - 1) * logits()).sum(1),
            "softplus": lambda: F.softplus(logits()).sum(1) - logits().diagonal(),
            "binary cross-entropy": lambda: F.binary_cross_entropy_with_logits(
                logits(), le.eye(n), reduction="none"
            ).sum(1),
        },
        n,
    )


@job("Hardest negatives")
def _(draw: Draw) -> Spellings:
    n = draw.size(4096)
    z, labels = draw.normal(n, 64), draw.labels(n, 100)

    def by_where(i: torch.Tensor, j: torch.Tensor) -> torch.Tensor:
        return torch.where(labels[i] != labels[j], (z[i] - z[j]).norm(), math.inf)

    def same() -> le.LazyTensor:
        return le.lazify(labels)[:, None] == labels

    return Spellings(
        lambda r: torch.cdist(z[r], z).masked_fill_(labels[r, None] == labels, math.inf).amin(1),
        {
            "where": lambda: le.ein(by_where).amin(1),
            "masked_fill": lambda: torch.cdist(le.lazify(z), z).masked_fill(same(), math.inf).min(1).values,
            "penalty": lambda: (by_formula(z, z).sqrt() + 1e6 * same()).amin(1),
        },
        n,
    )


@job("Pairwise ranking loss, with backward")
def _(draw: Draw) -> Spellings:
    n = draw.size(4096)
    s, grades = draw.learned(draw.normal(n)), draw.labels(n, 5)

    def by_logarithm(i: torch.Tensor, j: torch.Tensor) -> torch.Tensor:
        return (grades[i] > grades[j]) * torch.log1p(torch.exp(s[j] - s[i]))

    def by_sigmoid() -> le.LazyTensor:
        return (-F.logsigmoid(le.lazify(s)[:, None] - s) * (le.lazify(grades)[:, None] > grades).float()).sum(1)

    return Spellings(
        lambda r: (F.softplus(s - s[r, None]) * (grades[r, None] > grades)).sum(1),
        {
            "where": lambda: le.ein(lambda i, j: torch.where(grades[i] > grades[j], F.softplus(s[j] - s[i]), 0)).sum(1),
            "log1p": lambda: le.ein(by_logarithm).sum(1),
            "broadcasting": by_sigmoid,
        },
        n,
    )


@job("The best 100 of a collection")
def _(draw: Draw) -> Spellings:
    n = draw.size(1024)
    queries, items = draw.normal(n, 128), draw.normal(draw.size(50_000), 128)
    return Spellings(
        lambda r: (queries[r] @ items.T).topk(100).values,
        {
            "index function": lambda: le.ein(lambda i, j: queries[i] @ items[j]).topk(100).values,
            "product": lambda: (le.lazify(queries) @ le.lazify(items).T).topk(100).values,
            "by columns": lambda: le.ein(lambda j, i: (items[j] * queries[i]).sum()).topk(100, dim=0).values.T,
        },
        n,
    )
