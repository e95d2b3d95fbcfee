import words


def test_count():
    assert words.count("one, two three") == 3
