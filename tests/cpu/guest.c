// Runs under qemu-user, and calls kernels for foreign.py as if they were in its process: a page that one touches is
// fetched to the same address, and those that it changed are sent back when it returns.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { PAGE = 4096, MOST_PAGES = 1 << 14, RETURNED = 0, FETCH, CHANGED };
static char *pages[MOST_PAGES], as_fetched[MOST_PAGES][PAGE];
static int count;

static void receive(void *data, long size) {
  for (long got; size; size -= got, data = (char *)data + got)
    if ((got = read(0, data, size)) <= 0) _exit(0);
}

static void send_bytes(const void *data, long size) {
  if (write(1, data, size) != size) _exit(1);
}

static void send_message(long kind, long value) { send_bytes((long[]){kind, value}, 16); }

static void fetch(int signal, siginfo_t *fault, void *context) {
  char *page = (char *)((long)fault->si_addr & -PAGE);
  if (count == MOST_PAGES || mmap(page, PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) != page) _exit(2);
  send_message(FETCH, (long)page);
  receive(page, PAGE);
  memcpy(as_fetched[count], page, PAGE);
  pages[count++] = page;
}

// No worker starts, so the caller steals all their tasks.
int pthread_create(pthread_t *thread, const pthread_attr_t *settings, void *(*work)(void *), void *argument) { return 0; }
int pthread_join(pthread_t thread, void **result) { return 0; }

static long find(const char *path, const char *name) {
  void *library = dlopen(path, RTLD_NOW);
  if (!library) fputs(dlerror(), stderr), _exit(3);
  return (long)(strcmp(name, "memcpy") ? dlsym(library, name) : (void *)memcpy);
}

int main(void) {
  sigaction(SIGSEGV, &(struct sigaction){.sa_sigaction = fetch, .sa_flags = SA_SIGINFO}, 0);
  for (;;) {
    struct { long function, word[7]; char path[400], name[48]; } call;  // with no function, it finds `name`
    receive(&call, sizeof call);
    long *w = call.word, (*function)(long, long, long, long, long, long, long) = (void *)call.function;
    long result = function ? function(w[0], w[1], w[2], w[3], w[4], w[5], w[6]) : find(call.path, call.name);
    while (count--) {
      if (memcmp(pages[count], as_fetched[count], PAGE)) {
        send_message(CHANGED, (long)pages[count]);
        send_bytes(as_fetched[count], PAGE), send_bytes(pages[count], PAGE);
      }
      munmap(pages[count], PAGE);
    }
    count = 0;
    send_message(RETURNED, result);
  }
}
