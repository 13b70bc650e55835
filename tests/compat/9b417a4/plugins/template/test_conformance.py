from backendmap.testing import Conformance


class TestTemplate(Conformance):
    backend = "template"
