"""Problems from Hock and Schittkowski (1981), "Test Examples for Nonlinear Programming Codes".

Each takes a vector and an array module, and gives the loss, the equalities and the inequalities.
"""

from math import inf, sqrt

PROBLEMS = {}


def problem(start, minimum, bounds=None):
    def register(function):
        PROBLEMS[function.__name__] = function, start, minimum, bounds

    return register


@problem([-1.2, 1], 0)
def hs6(x, m):
    return (1 - x[0]) ** 2, [10 * (x[1] - x[0] ** 2)], []


@problem([2, 2], -sqrt(3))
def hs7(x, m):
    return m.log(1 + x[0] ** 2) - x[1], [(1 + x[0] ** 2) ** 2 + x[1] ** 2 - 4], []


@problem([-10, 10], -1)
def hs10(x, m):
    return x[0] - x[1], [], [-3 * x[0] ** 2 + 2 * x[0] * x[1] - x[1] ** 2 + 1]


@problem([2, 2], 9 - 23 * sqrt(7) / 8)
def hs14(x, m):
    loss = (x[0] - 2) ** 2 + (x[1] - 1) ** 2
    return loss, [x[0] - 2 * x[1] + 1], [1 - x[0] ** 2 / 4 - x[1] ** 2]


@problem([-1, -1], -99.96, ([2, -50], [50, 50]))
def hs21(x, m):
    return x[0] ** 2 / 100 + x[1] ** 2 - 100, [], [10 * x[0] - x[1] - 10]


@problem([-2.6, 2, 2], 0)
def hs26(x, m):
    return (x[0] - x[1]) ** 2 + (x[1] - x[2]) ** 4, [(1 + x[1] ** 2) * x[0] + x[2] ** 4 - 3], []


@problem([1, 1, 1], -16 * sqrt(2))
def hs29(x, m):
    return -x[0] * x[1] * x[2], [], [48 - x[0] ** 2 - 2 * x[1] ** 2 - 4 * x[2] ** 2]


@problem([10, 10, 10], -3456, (0, 42))
def hs37(x, m):
    girth = x[0] + 2 * x[1] + 2 * x[2]
    return -x[0] * x[1] * x[2], [], [72 - girth, girth]


@problem([2, 2, 2, 2], -1)
def hs39(x, m):
    return -x[0], [x[1] - x[0] ** 3 - x[2] ** 2, x[0] ** 2 - x[1] - x[3] ** 2], []


@problem([0.8] * 4, -0.25)
def hs40(x, m):
    equalities = [x[0] ** 3 + x[1] ** 2 - 1, x[0] ** 2 * x[3] - x[2], x[3] ** 2 - x[1]]
    return -x[0] * x[1] * x[2] * x[3], equalities, []


@problem([0, 0, 0, 0], -44)
def hs43(x, m):
    s = x * x
    loss = s.sum() + s[2] - 5 * x[0] - 5 * x[1] - 21 * x[2] + 7 * x[3]
    first = 8 - s.sum() - x[0] + x[1] - x[2] + x[3]
    second = 10 - s.sum() - s[1] - s[3] + x[0] + x[3]
    return loss, [], [first, second, 5 - 2 * s[0] - s[1] - s[2] - 2 * x[0] + x[1] + x[3]]


@problem([1, 1, 1], 6299.842428, (1e-5, inf))
def hs64(x, m):
    loss = 5 * x[0] + 5e4 / x[0] + 20 * x[1] + 72e3 / x[1] + 10 * x[2] + 144e3 / x[2]
    return loss, [], [1 - 4 / x[0] - 32 / x[1] - 120 / x[2]]


@problem([1, 5, 5, 1], 17.0140173, (1, 5))
def hs71(x, m):
    loss = x[0] * x[3] * (x[0] + x[1] + x[2]) + x[2]
    return loss, [(x * x).sum() - 40], [x[0] * x[1] * x[2] * x[3] - 25]


@problem([-2, 1.5, 2, -1, -1], -2.91970041)
def hs78(x, m):
    equalities = [(x * x).sum() - 10, x[1] * x[2] - 5 * x[3] * x[4], x[0] ** 3 + x[1] ** 3 + 1]
    return x[0] * x[1] * x[2] * x[3] * x[4], equalities, []


@problem([1, 2, 0, 4, 0, 1, 1], 680.6300573)
def hs100(x, m):
    a, b, c, d, e, f, g = (x[i] for i in range(7))
    loss = (a - 10) ** 2 + 5 * (b - 12) ** 2 + c**4 + 3 * (d - 11) ** 2 + 10 * e**6
    loss += 7 * f**2 + g**4 - 4 * f * g - 10 * f - 8 * g
    inequalities = [
        127 - 2 * a**2 - 3 * b**4 - c - 4 * d**2 - 5 * e,
        282 - 7 * a - 3 * b - 10 * c**2 - d + e,
        196 - 23 * a - b**2 - 6 * f**2 + 8 * g,
        -4 * a**2 - b**2 + 3 * a * b - 2 * c**2 - 5 * f + 11 * g,
    ]
    return loss, [], inequalities


@problem(
    [5000, 5000, 5000, 200, 350, 150, 225, 425],
    7049.2480205,
    ([100, 1000, 1000, *[10] * 5], [*[10_000] * 3, *[1000] * 5]),
)
def hs106(x, m):
    inequalities = [
        1 - 0.0025 * (x[3] + x[5]),
        1 - 0.0025 * (x[4] + x[6] - x[3]),
        1 - 0.01 * (x[7] - x[4]),
        x[0] * x[5] - 833.33252 * x[3] - 100 * x[0] + 83333.333,
        x[1] * x[6] - 1250 * x[4] - x[1] * x[3] + 1250 * x[3],
        x[2] * x[7] - 1250000 - x[2] * x[4] + 2500 * x[4],
    ]
    return x[0] + x[1] + x[2], [], inequalities
