from hypothesis import example, given
from hypothesis import strategies as st

from results.shapes import format_spec, parse_spec

NAMES = st.text(min_size=1) | st.text(":,'\"x1[] \n*", min_size=1)
SHAPES = st.lists(st.integers(-(10**9), 10**9), max_size=5).map(tuple)


@given(st.dictionaries(NAMES, SHAPES, max_size=4))
@example({"a':1,'b": (2,), "scalar": ()})
def test_printing_then_parsing_is_the_identity(shapes):
    assert list(parse_spec(format_spec(shapes)).items()) == list(shapes.items())


def test_names_need_no_quotes_where_that_is_clear():
    spec = 'input:0:1X3, inputs["tokens"]:[1, 8],"b:1":2'
    assert parse_spec(spec) == {"input:0": (1, 3), 'inputs["tokens"]': (1, 8), "b:1": (2,)}
