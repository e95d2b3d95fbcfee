#include <string.h>

#include "config.h"
#include "words.h"

int count_words(const char *text) {
    int count = 0;
    while (*(text += strspn(text, SEPARATORS))) {
        text += strcspn(text, SEPARATORS);
        count++;
    }
    return count;
}
