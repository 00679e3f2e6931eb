"""Maximum-entropy classifiers, as scikit-learn estimators."""

from keras_pmd._saving.classifiers import register_legacy_classifier_classes
from keras_pmd.classifiers.cpmd import CPMDClassifier
from keras_pmd.classifiers.med import MEDClassifier

__all__ = ["CPMDClassifier", "MEDClassifier"]

register_legacy_classifier_classes()
