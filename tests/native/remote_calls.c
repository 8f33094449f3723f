// Calls a library's functions for another process, with which it shares a file's pages at one address.
// remote_calls LIBRARY FILE ADDRESS SIZE. A line "NAME A B C D" gets the result; "&NAME 0 0 0 0" gets the address.
#include <dlfcn.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>

int main(int count, char **arguments) {
    void *library = dlopen(arguments[1], RTLD_NOW), *address = (void *)atol(arguments[3]);
    if (!library) return fprintf(stderr, "%s\n", dlerror()), 1;
    if (mmap(address, atol(arguments[4]), PROT_READ | PROT_WRITE, MAP_SHARED, open(arguments[2], O_RDWR), 0) != address)
        return fputs("The shared memory's address is taken.\n", stderr), 1;
    char name[100];
    for (long a, b, c, d; scanf("%99s %ld %ld %ld %ld", name, &a, &b, &c, &d) == 5; fflush(stdout)) {
        long (*function)(long, long, long, long) = dlsym(library, name + (*name == '&'));
        printf("%ld\n", *name == '&' ? (long)function : function(a, b, c, d));
    }
}
