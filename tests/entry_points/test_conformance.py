from tests.support.abilities import Published


class TestExample(Published):
    backend = "example"


class TestTemplate(Published):
    backend = "template"
