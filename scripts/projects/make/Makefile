CFLAGS = -Wall -fPIC

all: count libwords.so

configure: config.h

config.h: Makefile
	echo '#define SEPARATORS " ,"' > $@

main.o words.o: words.h config.h

libwords.a: words.o
	$(AR) rcsD $@ $^

libwords.so.1: words.o
	$(CC) -shared -o $@ $^

libwords.so: libwords.so.1
	ln -sf $< $@

count: main.o libwords.a
	$(CC) -o $@ $^

test: tested

# An empty file, of which only the time matters.
tested: count
	test "$$(./count 'one, two three')" = 3
	touch $@

clean:
	rm -f *.o *.a *.so* config.h count tested

.PHONY: all clean configure test
