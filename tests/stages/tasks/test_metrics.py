"""Each task's metric against an independent answer, and its interval against a bootstrap."""

import re

import numpy as np
import pytest
import torch
from sklearn.metrics import average_precision_score, f1_score

from infoprune.runs.records import Signature
from infoprune.stages.data.splits import JUDGEMENT, NO_TOKEN, Tagged
from infoprune.stages.tasks import TASKS, pseudo_values
from infoprune.stages.tasks.tag import entities_in

TAGS = ["O", "B-a", "I-a", "B-b", "I-b"]
COUNT = 300


def task_named(name, classes=()):
    return TASKS[name](list(classes), Signature((), True, 16), None)


def multilabel(rng):
    labels = rng.random((COUNT, 4)) < [0.4, 0.2, 0.1, 0.06]
    return labels, (2 * labels - 1 + rng.normal(size=labels.shape)).round(1), rng.normal(0, 0.5, labels.shape)


def regress(rng):
    labels = rng.exponential(size=(COUNT, 2)) * [1, 100]
    return labels, labels * rng.normal(1, 0.4, labels.shape), rng.normal(0, 0.2, labels.shape) * [1, 100]


def tag(rng):
    def tags():
        return rng.choice(5, (COUNT, 8), p=[0.8, 0.05, 0.05, 0.05, 0.05])

    true = tags()
    answers = np.where(rng.random(true.shape) < 0.2, tags(), true)
    change = np.where(rng.random(true.shape) < 0.1, tags(), answers) - answers
    return np.fromiter(map(Tagged.in_order, true), object), answers, change


def mean_precision(labels, answers):
    columns = zip(labels.T, answers.T, strict=True)
    return np.mean([np.mean([has[own >= cut].mean() for cut in own[has]]) for has, own in columns])


def entity_f1(labels, answers):
    texts = ("0".join("".join(map(str, row)) for row in each) for each in (answers, [e.tags for e in labels]))
    found, wanted = ({(*m.span(), m[0] < "3") for m in re.finditer("[12]2*|[34]4*", text)} for text in texts)
    return 2 * len(found & wanted) / (len(found) + len(wanted))


@pytest.mark.parametrize(
    ("name", "draw", "metric"),
    [
        ("multilabel", multilabel, mean_precision),
        ("match-labels", multilabel, lambda labels, answers: f1_score(labels, answers > 0, average="micro")),
        ("regress", regress, lambda labels, answers: 1 - np.mean(((answers - labels) / labels.std(0)) ** 2)),
        ("tag", tag, entity_f1),
    ],
)
def test_the_mean_is_the_metric_and_the_spread_is_the_bootstraps(name, draw, metric):
    task, rng = task_named(name, TAGS), np.random.default_rng(0)
    labels, answers, change = draw(rng)
    models = answers, answers + change
    first, second = (task.quality(each, labels) for each in models)
    assert first.mean() == pytest.approx(100 * metric(labels, answers))
    draws = rng.integers(COUNT, size=(120, COUNT))
    again = 100 * np.array([[metric(labels[rows], each[rows]) for each in models] for rows in draws])
    assert first.std() / COUNT**0.5 == pytest.approx(again[:, 0].std(), rel=0.2)
    assert (second - first).std() / COUNT**0.5 == pytest.approx(np.diff(again).std(), rel=0.2)


def test_the_jackknife_in_closed_form_is_the_plain_one():
    rng = np.random.default_rng(1)
    scores, labels = rng.integers(12, size=40) + 9.0 * (np.arange(40) == 3), rng.random(40) < 0.3
    without = np.array(
        [average_precision_score(np.delete(labels, n), np.delete(scores, n)) for n in range(40)]
    )
    wanted = average_precision_score(labels, scores) + 39 * (without.mean() - without)
    assert pseudo_values.of_average_precision(scores, labels) == pytest.approx(wanted)


@pytest.mark.parametrize(
    ("tags", "entities"),
    [
        ("B-a I-a O B-a B-a I-b", [(0, 1, "a"), (3, 3, "a"), (4, 4, "a"), (5, 5, "b")]),
        ("O I-a I-a O I-a", [(1, 2, "a"), (4, 4, "a")]),
        ("B-a E-a I-a S-a U-b B-b L-b", [(0, 1, "a"), (2, 2, "a"), (3, 3, "a"), (4, 4, "b"), (5, 6, "b")]),
        ("NOUN NOUN O", [(0, 0, "NOUN"), (1, 1, "NOUN")]),
    ],
)
def test_entities_by_hand(tags, entities):
    assert entities_in(tags.split(), "O") == set(entities)


def test_a_word_is_tagged_by_its_first_token_and_missed_if_it_is_cut_off():
    labels = np.array([Tagged(np.array([1, 2, 0, 3]), np.array([1, 3, 4, NO_TOKEN]))])
    task, answers = task_named("tag", TAGS), np.array([[3, 1, 4, 2, 0, 3]])
    assert task.other_metrics(answers, labels) == {"precision": 100, "recall": 50}
    assert task.loss(20 * torch.eye(5)[answers], labels) < 1e-6


def test_a_lost_type_of_entity_or_a_lost_label_fails():
    labels, start, _ = tag(np.random.default_rng(0))
    task = task_named("tag", TAGS)
    assert "class b has collapsed" in task.failure(np.where(start > 2, 0, start), start, labels)
    assert task.failure(start, start, labels) is None
    labels, start, _ = multilabel(np.random.default_rng(0))
    task = task_named("multilabel", "abcd")
    assert "class d has collapsed" in task.failure(start - [0, 0, 0, 9], start, labels)


def test_ndcg_by_hand_with_a_value_for_each_query_that_can_be_ranked():
    rows = [(7, 0, 0.9), (3, 1, 0.5), (7, 2, 0.1), (3, 0, 0.5), (7, 1, 0.4), (5, 0, 0.2), (5, 0, 0.3)]
    labels = np.array([(query, relevance, False) for query, relevance, _ in rows], JUDGEMENT)
    scores, second = np.array([[score] for *_, score in rows]), 1 / np.log2(3)
    tied, reversed_ = (1 + second) / 2, (second + 2 / 2) / (2 + second)
    assert task_named("rank").quality(scores, labels) == pytest.approx([100 * tied, 100 * reversed_])


def test_with_no_judgements_only_the_order_counts_and_its_top_most():
    task, scores = task_named("match-order"), np.tile(-np.arange(12.0), 2)[:, None]
    labels = task.labels_from(scores, np.array([(n // 12, np.nan, False) for n in range(24)], JUDGEMENT))
    assert task.quality(np.exp(scores), labels) == pytest.approx([100, 100])
    scores[[0, 1, 20, 21]] = scores[[1, 0, 21, 20]]
    top, bottom = task.quality(scores, labels)
    assert top < 90 and 99.9 < bottom < 100
