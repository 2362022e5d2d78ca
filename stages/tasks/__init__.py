"""What a model is for. Nothing outside this package knows a loss or a metric."""

from typing import TYPE_CHECKING

from infoprune.registry import Registry

if TYPE_CHECKING:
    from .task import Task

TASKS: "Registry[type[Task]]" = Registry(
    "tasks",
    __name__,
    {
        "classify": "classify:Classify",
        "multilabel": "multilabel:Multilabel",
        "regress": "regress:Regress",
        "rank": "rank:Rank",
        "tag": "tag:Tag",
        "generate": "generate:Generate",
        "match-classes": "match:MatchClasses",
        "match-outputs": "match:MatchOutputs",
        "match-labels": "match:MatchLabels",
        "match-scores": "match:MatchScores",
        "match-embedding": "match:MatchNeighbours",
        "match-tokens": "match:MatchEntities",
        "match-order": "match:MatchOrder",
    },
)
