/* Makes the system calls that its arguments name, and prints the errno of each. */
#define _GNU_SOURCE
#include <errno.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

static void *nothing(void *argument) { return argument; }

static long clone_with(long flags) {
    long pid = syscall(SYS_clone, flags | SIGCHLD, 0, 0, 0, 0);
    if (pid == 0) _exit(0);
    return pid;
}

static long thread(void) {
    pthread_t id;
    errno = pthread_create(&id, NULL, nothing, NULL);
    return errno ? -1 : 0;
}

#ifdef __x86_64__
static long as_32_bit(long number) {
    __asm__ volatile("int $0x80" : "+a"(number) : "b"(CLONE_NEWUSER) : "r8", "r9", "r10", "r11");
    errno = -(int)number;
    return (int)number;
}
#endif

static long attempt(const char *name) {
    int mode;
#define CASE(text, call) if (!strcmp(name, text)) return call
    CASE("thread", thread());
    CASE("fork", clone_with(0));
    CASE("clone_user", clone_with(CLONE_NEWUSER));
    CASE("clone3", syscall(SYS_clone3, NULL, 0));
    CASE("unshare_user", unshare(CLONE_NEWUSER));
    CASE("unshare_uts", unshare(CLONE_NEWUTS));
    CASE("unshare_files", unshare(CLONE_FILES));
    CASE("numa", syscall(SYS_get_mempolicy, &mode, NULL, 0, NULL, 0));
    CASE("keyctl", syscall(SYS_keyctl, -1, 0, 0, 0, 0));
    CASE("io_uring", syscall(SYS_io_uring_setup, 0, NULL));
    CASE("chroot", chroot("/"));
    CASE("unix", socket(AF_UNIX, SOCK_STREAM, 0));
    CASE("inet", socket(AF_INET, SOCK_STREAM, 0));
    CASE("netlink", socket(AF_NETLINK, SOCK_RAW, 0));
    CASE("vsock", socket(AF_VSOCK, -1, 0));
    CASE("vsock_high_bits", syscall(SYS_socket, 1L << 32 | AF_VSOCK, -1, 0));
    CASE("getppid", syscall(SYS_getppid));
    CASE("future", syscall(999));
#ifdef __x86_64__
    CASE("getpid_32", as_32_bit(20));
    CASE("unshare_user_32", as_32_bit(310));
#endif
    _exit(2);
}

int main(int count, char **names) {
    for (int i = 1; i < count; i++)
        dprintf(1, "%s %d\n", names[i], attempt(names[i]) < 0 ? errno : 0);
    return 0;
}
