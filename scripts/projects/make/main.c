#include <stdio.h>

#include "words.h"

int main(int argc, char **argv) {
    printf("%d\n", argc > 1 ? count_words(argv[1]) : 0);
}
