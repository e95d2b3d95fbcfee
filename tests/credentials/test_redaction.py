import base64
import itertools

from hypothesis import given, settings, strategies as st

from fumehood.credentials import Redactor, Stream, wrapped
from support import examples

VALUE = "abab+cab/é 12"
pieces = st.lists(st.sampled_from([VALUE, VALUE[:5], VALUE[5:], "ab", "a", "\n", "*"]), max_size=8)


def redactor():
    made = Redactor()
    made.learn("K", VALUE)
    return made


def through(stream, data, cuts):
    edges = [0, *sorted(cuts), len(data)]
    return b"".join(stream.feed(data[a:b]) for a, b in itertools.pairwise(edges)) + stream.flush()


@settings(max_examples=examples(500))
@given(pieces, st.lists(st.integers(0, 60), max_size=12), st.booleans())
def test_however_a_stream_is_cut_the_result_is_the_same(parts, cuts, same_length):
    data = "".join(parts).encode()
    passed = through(Stream(redactor(), same_length=same_length), data, cuts)
    assert passed == redactor().redact(data, same_length=same_length)
    assert VALUE.encode() not in passed


@settings(max_examples=examples(500))
@given(pieces, st.lists(st.integers(0, 60), max_size=12), st.booleans())
def test_an_eager_stream_lets_no_value_through_and_changes_nothing_else(parts, cuts, same_length):
    data = "".join(parts).encode()
    passed = through(Stream(redactor(), same_length=same_length, eager=3), data, cuts)
    assert VALUE.encode() not in passed
    assert passed == data or VALUE.encode() in data
    assert len(passed) == len(data) or not same_length


@settings(max_examples=examples(200))
@given(pieces, st.lists(st.integers(0, 60), max_size=12))
def test_only_the_owners_values_are_held_back_and_no_value_passes_whole(parts, cuts):
    data = "".join(parts).encode()
    own, other = (Stream(redactor(), same_length=True, owners=[name]) for name in "KL")
    assert through(own, data, cuts) == redactor().redact(data, same_length=True)
    edges = itertools.pairwise([0, *sorted(cuts), len(data)])
    passed = [(other.feed(data[a:b]), data[a:b]) for a, b in edges]
    assert all(len(out) == len(given) for out, given in passed)
    assert VALUE.encode() not in b"".join(out for out, _ in passed)


@given(
    st.binary(max_size=5),
    st.binary(max_size=5),
    st.sampled_from([base64.b64encode, base64.urlsafe_b64encode]),
)
def test_base64_at_any_offset(before, after, encode):
    assert b"[fumehood:redacted:K]" in redactor().redact(encode(before + VALUE.encode() + after))


def test_a_line_of_base64_is_noticed_wherever_it_stands():
    near_miss = b"a......." * 8  # Its every eighth byte is a digit.
    for start, gap in itertools.product((b"", near_miss), (*range(20), *range(3960, 4120))):
        for end in (b"", b"\n"):
            assert wrapped.joined(start + b"." * gap + b"a" * 56 + end)
            assert not wrapped.joined(start + b"." * gap + b"a" * 55 + end)
