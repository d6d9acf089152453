"""Fourier sums and waves."""

import math

import torch
import torch.nn.functional as F

import lazyein as le

from .job import Draw, Spellings, job


@job("Non-uniform Fourier sum")
def _(draw: Draw) -> Spellings:
    n = draw.size(8192)
    k, x, c = draw.normal(n, 2, scale=3), draw.uniform(n, 2), draw.complex(n)

    def plain(r: slice) -> torch.Tensor:
        phases = -math.tau * k[r] @ x.T
        parts = torch.view_as_real(c)
        return torch.view_as_complex(phases.cos() @ parts) + 1j * torch.view_as_complex(phases.sin() @ parts)

    def real() -> torch.Tensor:
        def parts(i: torch.Tensor, j: torch.Tensor) -> torch.Tensor:
            phase = -math.tau * (k[i] @ x[j])
            return torch.stack([phase.cos() * a[j] - phase.sin() * b[j], phase.sin() * a[j] + phase.cos() * b[j]])

        a, b = c.real, c.imag
        return torch.view_as_complex(le.ein(parts).sum(1).evaluate())

    def by_polar(i: torch.Tensor, j: torch.Tensor) -> torch.Tensor:
        return torch.polar(c[j].abs(), c[j].angle() - math.tau * (k[i] @ x[j]))

    return Spellings(
        plain,
        {
            "exp": lambda: le.ein(lambda i, j: torch.exp(-2j * math.pi * (k[i] @ x[j]))) @ c,
            "operations": lambda: (torch.exp(-2j * math.pi * (le.lazify(k) @ le.lazify(x).T)) * c).sum(1),
            "polar": lambda: le.ein(by_polar).sum(1),
            "real numbers": real,
        },
        n,
    )


@job("Non-uniform Fourier sum, with backward", tolerance=1e-3)
def _(draw: Draw) -> Spellings:
    n = draw.size(4096)
    k, x, c = draw.learned(draw.normal(n, 2, scale=3)), draw.uniform(n, 2), draw.learned(draw.complex(n))

    def by_parts(phases, parts) -> torch.Tensor:
        real, imaginary = phases.cos() @ parts, phases.sin() @ parts
        if isinstance(real, le.LazyTensor):
            real, imaginary = le.evaluate(real, imaginary)
        return (torch.view_as_complex(real) + 1j * torch.view_as_complex(imaginary)).abs()

    def phases() -> le.LazyTensor:
        return le.ein(lambda i, j: -math.tau * (k[i] @ x[j]))

    return Spellings(
        lambda r: by_parts(-math.tau * k[r] @ x.T, torch.view_as_real(c)),
        {
            "exp": lambda: (torch.exp(1j * phases()) @ c).abs(),
            "cos and sin": lambda: (torch.complex(phases().cos(), phases().sin()) @ c).abs(),
            "conjugate": lambda: (torch.exp(-1j * phases()).conj() @ c).abs(),
            "real numbers": lambda: by_parts(phases(), le.lazify(torch.view_as_real(c))),
        },
        n,
    )


@job("Mean of random Fourier features, with backward", tolerance=1e-3)
def _(draw: Draw) -> Spellings:
    n, m = draw.size(16_384), draw.size(2048)
    x, w, phase = draw.normal(n, 8), draw.learned(draw.normal(m, 8, scale=0.3)), draw.uniform(m, scale=math.tau)
    return Spellings(
        lambda r: torch.cos(F.linear(x, w[r], phase[r])).mean(0),
        {
            "index function": lambda: le.ein(lambda i, j: torch.cos(x[i] @ w[j] + phase[j])).mean(0),
            "operations": lambda: torch.cos(le.lazify(x) @ le.lazify(w).T + phase).mean(0),
            "linear": lambda: le.ein(lambda i: torch.cos(F.linear(x[i], w, phase))).mean(0),
        },
        m,
    )


@job("Debye scattering", tolerance=1e-3)
def _(draw: Draw) -> Spellings:
    n = draw.size(1024)
    x, q = draw.normal(n, 3), 0.1 + draw.uniform(64, scale=3)

    def by_quotient(a: torch.Tensor, i: torch.Tensor, j: torch.Tensor) -> torch.Tensor:
        qr = q[a] * (x[i] - x[j]).norm()
        return torch.where(i == j, 1, torch.sin(qr) / qr)

    def plain() -> torch.Tensor:
        r = F.pdist(x)
        return torch.stack([n + 2 * (torch.sin(each * r) / r).sum() / each for each in q])

    return Spellings(
        plain,
        {
            "sinc": lambda: le.ein(lambda i, j: torch.sinc(q * (x[i] - x[j]).norm() / math.pi)).sum((0, 1)),
            "quotient": lambda: le.ein(by_quotient).sum((1, 2)),
            "broadcasting": lambda: torch.sinc(q[:, None, None] / math.pi * torch.cdist(le.lazify(x), x)).sum((1, 2)),
        },
    )


@job("Field of point sources of sound", tolerance=1e-3)
def _(draw: Draw) -> Spellings:
    n, wavenumber = draw.size(8192), 5.0
    x, y, strength = draw.normal(n, 3), draw.normal(n, 3) + 8, draw.complex(n)

    def plain(r: slice) -> torch.Tensor:
        d, parts = torch.cdist(x[r], y), torch.view_as_real(strength)
        real, imaginary = (torch.view_as_complex((wave(wavenumber * d) / d) @ parts) for wave in (torch.cos, torch.sin))
        return real + 1j * imaginary

    def green(wave) -> torch.Tensor:
        return le.ein(lambda i, j: wave((x[i] - y[j]).norm())) @ strength

    return Spellings(
        plain,
        {
            "exp": lambda: green(lambda r: torch.exp(1j * wavenumber * r) / r),
            "polar": lambda: green(lambda r: torch.polar(1 / r, wavenumber * r)),
            "cos and sin": lambda: green(lambda r: (torch.cos(wavenumber * r) + 1j * torch.sin(wavenumber * r)) / r),
        },
        n,
    )


@job("Periodogram of uneven samples", tolerance=1e-3)
def _(draw: Draw) -> Spellings:
    n = draw.size(8192)
    t, y, omega = draw.uniform(n, scale=10), draw.normal(n), draw.uniform(n, scale=10)

    def plain(r: slice) -> torch.Tensor:
        phases = torch.outer(omega[r], t)
        return (phases.cos() @ y) ** 2 + (phases.sin() @ y) ** 2

    def by_sums() -> le.LazyTensor:
        phases = le.lazify(omega)[:, None] * t
        return (y * phases.cos()).sum(1) ** 2 + (y * phases.sin()).sum(1) ** 2

    return Spellings(
        plain,
        {
            "sums": by_sums,
            "complex": lambda: le.ein(lambda f, j: y[j] * torch.exp(1j * omega[f] * t[j])).sum(1).abs() ** 2,
        },
        n,
    )
