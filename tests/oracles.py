"""The algorithms in plain NumPy, line for line as they are published. They import no gsgd code."""

import numpy as np


def evaluate_at(value, k):
    return value(k) if callable(value) else value


def gsgd(grad, W, steps, alpha0, *, policy=None, b1=None, b2=None, eps=1e-8, beta=0.0, decay=0.0):
    """`grad(W, k)` is the gradient of batch k. Returns W_1, W_2, ..."""
    v = m = np.zeros_like(W)
    previous, path = W, []
    for k in range(steps):
        g = grad(W, k)
        alpha = (
            evaluate_at(alpha0, k) if policy is None else policy(k, evaluate_at(alpha0, k), W, g)
        )
        if b2 is not None:
            v = evaluate_at(b2, k) * v + (1 - evaluate_at(b2, k)) * np.abs(g) ** 2
        w = 1 if b2 is None else 1 / np.sqrt(eps + v)
        m = g if b1 is None else evaluate_at(b1, k) * m + (1 - evaluate_at(b1, k)) * g
        W, previous = (
            W - alpha * w * m + evaluate_at(beta, k) * (W - previous) - alpha * decay * W,
            W,
        )
        path.append(W)
    return np.array(path)


def momentum_sgd(grad, theta, steps, rate, mu, tau, nesterov):
    b, path = None, []
    for t in range(steps):
        g = grad(theta)
        if evaluate_at(mu, t) != 0:
            b = g if b is None else evaluate_at(mu, t) * b + (1 - tau) * g
            g = g + evaluate_at(mu, t) * b if nesterov else b
        theta = theta - evaluate_at(rate, t) * g
        path.append(theta)
    return np.array(path)


def nesterov_velocity(grad, theta, steps, alpha, mu):
    v, path = np.zeros_like(theta), []
    for _ in range(steps):
        v = mu * v + grad(theta - alpha * mu * v)
        theta = theta - alpha * v
        path.append(theta)
    return np.array(path)


def accelerated(grad, x, steps, alpha, beta, *, prox=lambda x, alpha: x, decay=0.0, restart=False):
    """`alpha(k, y, g)` is the rate and `beta(j)` the momentum j steps into the sequence."""
    previous, j, path = x, 0, []
    for k in range(steps):
        y = x + beta(j) * (x - previous) if j else x
        g = grad(y)
        rate = alpha(k, y, g)
        x, previous = prox(y - rate * (g + decay * x), rate), x
        j = 0 if restart and (y - x) @ (x - previous) > 0 else j + 1
        path.append(x)
    return np.array(path)


def fista(k):
    t = [None, 1.0]
    for _ in range(k):
        t.append((1 + np.sqrt(1 + 4 * t[-1] ** 2)) / 2)
    return (t[k] - 1) / t[k + 1]


def make_policy_oracle(name, alpha0, f, hessian):
    """A function (k, W, g) -> α_k that remembers the run so far."""
    Ws, gs, alphas, norm = [], [], [], np.linalg.norm

    def cauchy(g):
        return g @ g / (g @ hessian @ g)

    def compute_rate(k, W, g):
        if name == "step_decay":
            return alpha0 * 0.5 ** (k // 3)
        if name == "cauchy":
            return cauchy(g)
        if name == "lagged_cauchy":
            return cauchy(gs[max(k - 1, 0)])
        if name == "polyak":
            return min(alpha0, f(W) / (g @ g))
        if name == "adagrad_norm":
            return alpha0 / np.sqrt(1e-3 + sum(g @ g for g in gs))
        if name == "dog":
            reach = max(1e-3 * (1 + norm(Ws[0])), *(norm(x - Ws[0]) for x in Ws))
            return alpha0 * reach / np.sqrt(sum(g @ g for g in gs))
        if k == 0:
            return alpha0
        if name == "hypergradient":
            return alphas[-1] + 1e-3 * g @ gs[-2]
        if name == "sgd_bb":
            if k < 6 or k % 3:
                return alphas[-1]
            s, y = W - Ws[k - 3], np.mean(gs[k - 3 : k], 0) - np.mean(gs[k - 6 : k - 3], 0)
            return s @ s / abs(s @ y) / 3
        s, y = W - Ws[-2], g - gs[-2]
        if name == "adgd":
            theta = alphas[-1] / alphas[-2] if k > 1 else np.inf
            return min(np.sqrt(1 + theta) * alphas[-1], norm(s) / (2 * norm(y)))
        return {"bb1": s @ s / (s @ y), "bb2": s @ y / (y @ y), "bb3": norm(s) / norm(y)}[name]

    def rule(k, W, g):
        Ws.append(W)
        gs.append(g)
        alphas.append(compute_rate(k, W, g))
        return alphas[-1]

    return rule


def refresh_basis(covariance, basis):
    """One power iteration, with the documented regularization and the signs kept."""
    power = covariance @ basis
    basis, r = np.linalg.qr(power / (np.abs(power).max() or 1) + 1e-5 * basis)
    return basis * np.sign(np.diag(r))


def one_sided_soap(grads, alpha):
    """Adam without bias correction in the left eigenbasis, refreshed at steps 0-10, 20, 30, ..."""
    basis, covariance = np.eye(grads.shape[1]), 0
    W = v = m = 0
    for k, g in enumerate(grads):
        if k <= 10 or k % 10 == 0:
            covariance = 0.6 * covariance + g @ g.T / np.abs(g).max() ** 2
            basis = refresh_basis(covariance, basis)
        v = 0.9 * v + 0.1 * (basis.T @ g) ** 2
        m = 0.8 * m + 0.2 * basis.T @ g
        W = W - alpha * basis @ (m / np.sqrt(v + 1e-6))
    return W


def reference_soap(compute_gradient, W, rates, b=0.95):
    """As Vyas et al. run it: the first gradient gives the eigenvectors, and takes no step."""
    G = compute_gradient(W)
    L, R, M, V = G @ G.T, G.T @ G, 0, 0
    QL, QR = (np.linalg.eigh(C)[1][:, ::-1] for C in (L, R))
    for t, alpha in enumerate(rates[1:], 1):
        G = compute_gradient(W)
        M, V = b * M + (1 - b) * G, b * V + (1 - b) * (QL.T @ G @ QR) ** 2
        W = W - alpha * QL @ (QL.T @ M @ QR / (np.sqrt(V) + 1e-8)) @ QR.T / np.sqrt(1 - b**t)
        L, R = b * L + G @ G.T, b * R + G.T @ G
        if t % 10 == 0:
            QL, QR = np.linalg.qr(L @ QL)[0], np.linalg.qr(R @ QR)[0]
    return W


def soap(W, grads, alpha, b1, b2, eps, decay, interval, leads):
    """Algorithm 3 of Vyas et al. 2024, refreshed after each of the first 10 steps too.

    Each side is refreshed `leads` steps before the end of an interval, or never for a lead of None.
    """
    QL, QR = (
        np.eye(len(G)) if lead is None else refresh_basis(G @ G.T, np.eye(len(G)))
        for G, lead in zip((grads[0], grads[0].T), leads, strict=True)
    )
    L = R = M = V = 0
    for t, G in enumerate(grads, 1):
        M = b1 * M + (1 - b1) * G
        V = b2 * V + (1 - b2) * (QL.T @ G @ QR) ** 2
        N = (QL.T @ M @ QR) / (1 - b1**t) / (np.sqrt(V / (1 - b2**t)) + eps)
        W = W - alpha * (QL @ N @ QR.T + decay * W)
        L, R = b2 * L + (1 - b2) * G @ G.T, b2 * R + (1 - b2) * G.T @ G
        QL, QR = (
            refresh_basis(C, Q)
            if lead is not None and (t <= 10 or (t + lead - 10) % interval == 0)
            else Q
            for C, Q, lead in zip((L, R), (QL, QR), leads, strict=True)
        )
    return W


def shampoo(W, grads, alpha, b1, b2, decay, eps, root, kl, interval):
    """One block, with Adam's norm. The roots are refreshed at steps 0 to 9, and at intervals."""

    def compute_root(C):
        values, vectors = np.linalg.eigh(C + eps * np.linalg.norm(C) * np.eye(len(C)))
        return vectors * values ** (-1 / root) @ vectors.T

    def match_norm(X, template):
        return X * np.linalg.norm(template) / np.linalg.norm(X)

    PL, PR = map(np.eye, W.shape)
    L = R = M = V = 0
    for k, G in enumerate(grads):
        M, V = b1 * M + (1 - b1) * G, b2 * V + (1 - b2) * G**2
        adam = M / (1 - b1 ** (k + 1)) / (np.sqrt(V / (1 - b2 ** (k + 1))) + 1e-8)
        X, Y = (match_norm(G @ PR, G), match_norm(PL @ G, G)) if kl else (G, G)
        L, R = b2 * L + X @ X.T, b2 * R + Y.T @ Y
        if k < 10 or k % interval == 0:
            PL, PR = compute_root(L), compute_root(R)
        W = W - alpha * (match_norm(PL @ M @ PR, adam) + decay * W)
    return W


def mars(x, steps, alpha, b1, b2, gamma):
    """Approximate MARS-AdamW (Yuan et al. 2024), on the sum of cosh(x)."""
    m, v, last = 0, 0, np.sinh(x)
    for t in range(1, steps + 1):
        g = np.sinh(x)
        c, last = g + gamma * b1 / (1 - b1) * (g - last), g
        c = c / max(np.linalg.norm(c), 1)
        m, v = b1 * m + (1 - b1) * c, b2 * v + (1 - b2) * c**2
        x = x - alpha * m / (1 - b1**t) / (np.sqrt(v / (1 - b2**t)) + 1e-8)
    return x


def sophia(x, steps, alpha, b1, b2, gamma):
    """Algorithm 3 of Liu et al. 2023, on the sum of cosh(x), with its exact Hessian."""
    m = h = 0
    for t in range(1, steps + 1):
        m = b1 * m + (1 - b1) * np.sinh(x)
        if t % 10 == 1:
            h = b2 * h + (1 - b2) * np.cosh(x)
        x = x - alpha * np.clip(m / np.maximum(gamma * h, 1e-12), -1, 1)
    return x
