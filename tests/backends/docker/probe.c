// Prints what a program sees of its container, one "fact<TAB>value" to a line.
// It reads only the container's own view, and its calls have no effect outside this process.
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <glob.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <sched.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/personality.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/sysmacros.h>
#include <sys/utsname.h>
#include <termios.h>
#include <unistd.h>

#define EACH(name, ...) \
    for (const char **at = (const char *[]){__VA_ARGS__, NULL}, *name; (name = *at); at++)

static char *text(const char *format, ...) {
    va_list values;
    char *result;
    va_start(values, format);
    if (vasprintf(&result, format, values) < 0) abort();
    va_end(values);
    return result;
}

static const char *outcome(long result) { return result < 0 ? strerrorname_np(errno) : "ok"; }

static char *content(const char *path) {
    static char buffer[1 << 16];
    FILE *file = fopen(path, "r");
    if (!file) return strdup(strerrorname_np(errno));
    buffer[fread(buffer, 1, sizeof buffer - 1, file)] = 0;
    fclose(file);
    return strdup(buffer);
}

static void show_content(const char *fact, const char *path) {
    char *all = content(path);
    for (char *end = all; (end = strchr(end, '\n'));) *end = end[1] ? '|' : 0;
    printf("%s\t%s\n", fact, all);
}

static char *describe(const struct stat *found) {
    char kind = "?pc?d?b?f?l?s"[found->st_mode >> 12];
    char *device = kind == 'c' || kind == 'b'
        ? text(" %u,%u", major(found->st_rdev), minor(found->st_rdev)) : "";
    return text("%c %o %u:%u%s", kind, found->st_mode & 07777, found->st_uid, found->st_gid, device);
}

static void show_file(const char *path) {
    struct stat found;
    char target[256] = "";
    if (lstat(path, &found)) return;
    if (readlink(path, target, sizeof target - 1) > 0) printf("file %s\t-> %s\n", path, target);
    else printf("file %s\t%s\n", path, describe(&found));
}

static void show_sysctl(const char *path) {
    struct stat found;
    if (!stat(path, &found) && S_ISREG(found.st_mode))
        show_content(text("sysctl %s", path + strlen("/proc/sys/")), path);
}

static void for_matches(const char *pattern, void (*show)(const char *)) {
    glob_t found;
    if (glob(pattern, 0, NULL, &found)) return;
    for (size_t i = 0; i < found.gl_pathc; i++) show(found.gl_pathv[i]);
}

static void descriptors(void) {
    for (int fd = 0; fd < 1024; fd++) {
        struct stat found;
        if (fstat(fd, &found)) continue;
        printf("fd %d\t%s\n", fd, describe(&found));
        printf("fd %d flags\t%o\n", fd, fcntl(fd, F_GETFL) & (O_ACCMODE | O_NONBLOCK | O_APPEND));
        if (S_ISFIFO(found.st_mode)) printf("fd %d capacity\t%d\n", fd, fcntl(fd, F_GETPIPE_SZ));
    }
    printf("open /dev/stdin\t%s\n", outcome(open("/dev/stdin", O_RDONLY | O_NONBLOCK)));
    EACH(path, "/dev/stdout", "/dev/stderr", "/dev/tty", "/dev/console", "/dev/ptmx", "/dev/null",
         "/proc/1/fd/1", "/proc/1/fd/2")
        printf("open %s\t%s\n", path, outcome(open(path, O_WRONLY | O_NOCTTY | O_NONBLOCK)));
    EACH(path, "/proc/1/environ", "/proc/1/cmdline", "/proc/self/environ")
        printf("open %s\t%s\n", path, outcome(open(path, O_RDONLY)));
}

static void terminal(void) {
    struct termios modes;
    if (tcgetattr(1, &modes)) return;
    printf("terminal name\t%s\n", ttyname(1));
    printf("terminal modes\t%x %x %x %x\n", modes.c_iflag, modes.c_oflag, modes.c_cflag, modes.c_lflag);
    printf("terminal keys\t");
    for (int i = 0; i <= VEOL2; i++) printf("%x ", modes.c_cc[i]);
    printf("\nterminal foreground\t%d\n", tcgetpgrp(1) == getpgrp());
}

static void process(void) {
    static const char *wanted = " Umask Uid Gid Groups SigPnd ShdPnd SigBlk SigIgn CapInh CapPrm "
        "CapEff CapBnd CapAmb NoNewPrivs Seccomp THP_enabled Cpus_allowed_list Mems_allowed_list "
        "Speculation_Store_Bypass SpeculationIndirectBranch ";
    char *rest = content("/proc/self/status"), *line;
    while ((line = strsep(&rest, "\n"))) {
        char *name = strsep(&line, ":");
        if (strstr(wanted, text(" %s ", name))) printf("status %s%s\n", name, line);
    }
    printf("pid is 1\t%d\npid of parent\t%s\n", getpid() == 1,
           getppid() > 1 ? "another" : text("%d", getppid()));
    printf("leads session\t%d\nleads group\t%d\n", getsid(0) == getpid(), getpgrp() == getpid());
    int death_signal;
    prctl(PR_GET_PDEATHSIG, &death_signal);
    printf("parent death signal\t%d\ndumpable\t%d\n", death_signal, prctl(PR_GET_DUMPABLE));
    printf("securebits\t%d\ntimer slack\t%d\n", prctl(PR_GET_SECUREBITS), prctl(PR_GET_TIMERSLACK));
    printf("personality\t%x\nnice\t%d\n", personality(0xffffffff), getpriority(PRIO_PROCESS, 0));
    printf("scheduler\t%d\nworkdir\t%s\n", sched_getscheduler(0), getcwd(NULL, 0));
    EACH(name, "oom_score_adj", "uid_map", "gid_map", "setgroups", "coredump_filter", "loginuid")
        show_content(text("self %s", name), text("/proc/self/%s", name));
    int number = 0;
    EACH(name, "cpu", "fsize", "data", "stack", "core", "rss", "nproc", "nofile", "memlock", "as",
         "locks", "sigpending", "msgqueue", "nice", "rtprio", "rttime") {
        struct rlimit limit;
        getrlimit(number++, &limit);
        printf("rlimit %s\t%ld %ld\n", name, (long)limit.rlim_cur, (long)limit.rlim_max);
    }
    for (char **each = environ; *each; each++) {
        int length = strcspn(*each, "=");
        printf("env %.*s\t%s\n", length, *each, *each + length + 1);
    }
}

// The arguments are invalid, so a call does nothing, and its error tells if a filter stopped it.
#define CALL(name) printf("call " #name "\t%s\n", outcome(syscall(SYS_##name, -1L, -1L, -1L, -1L, -1L, -1L)))
#define SOCKET(name, ...) printf("socket " name "\t%s\n", outcome(socket(__VA_ARGS__)))

static void calls(void) {
    CALL(adjtimex); CALL(clock_adjtime); CALL(clone3); CALL(close_range); CALL(copy_file_range);
    CALL(epoll_pwait2); CALL(faccessat2); CALL(fanotify_mark); CALL(futex_waitv);
    CALL(get_mempolicy); CALL(getcpu); CALL(getrandom); CALL(inotify_init1); CALL(io_setup);
    CALL(io_uring_setup); CALL(ioprio_get); CALL(kcmp); CALL(keyctl);
    CALL(landlock_create_ruleset); CALL(mbind); CALL(membarrier); CALL(memfd_create);
    CALL(memfd_secret); CALL(migrate_pages); CALL(mincore); CALL(mlock2); CALL(move_pages);
    CALL(mq_open); CALL(name_to_handle_at); CALL(openat2); CALL(pidfd_getfd); CALL(pidfd_open);
    CALL(pkey_alloc); CALL(process_vm_readv); CALL(rseq); CALL(sched_setattr); CALL(seccomp);
    CALL(set_mempolicy); CALL(statx); CALL(vmsplice);
#ifdef SYS_modify_ldt
    printf("call modify_ldt\t%s\n", outcome(syscall(SYS_modify_ldt, 0, NULL, 0)));
#endif
    printf("call unshare\t%s\n", outcome(unshare(CLONE_FS)));
    printf("call personality\t%s\n", outcome(personality(ADDR_NO_RANDOMIZE)));
    SOCKET("tcp", AF_INET, SOCK_STREAM, 0);
    SOCKET("tcp6", AF_INET6, SOCK_STREAM, 0);
    SOCKET("netlink", AF_NETLINK, SOCK_RAW, 0);
    SOCKET("ping", AF_INET, SOCK_DGRAM, IPPROTO_ICMP);
    SOCKET("raw", AF_INET, SOCK_RAW, IPPROTO_ICMP);
    struct sockaddr_in low = {AF_INET, htons(80), {htonl(INADDR_LOOPBACK)}};
    printf("socket low port\t%s\n", outcome(bind(socket(AF_INET, SOCK_STREAM, 0), &low, sizeof low)));
}

static void mounts(void) {
    char *rest = content("/proc/self/mounts"), *line, target[256], type[64], options[4096];
    while ((line = strsep(&rest, "\n"))) {
        if (sscanf(line, "%*s %255s %63s %4095s", target, type, options) != 3) continue;
        // The storage under the root, and under what is bound from the host, is the host's choice.
        if (!strcmp(target, "/") || !strncmp(target, "/etc/", 5)) {
            printf("mount %s\t%.2s", target, options);
            EACH(flag, "nosuid", "nodev", "noexec") if (strstr(options, flag)) printf(",%s", flag);
            printf("\n");
        } else printf("mount %s\t%s %s\n", target, type, options);
    }
    rest = content("/proc/self/cgroup");
    while ((line = strsep(&rest, "\n")) && strsep(&line, ":") && line) {
        char *controllers = strsep(&line, ":");
        printf("cgroup %s\t%s\n", *controllers ? controllers : "unified", line);
    }
    EACH(name, "memory.max", "cpu.max", "pids.max", "memory/memory.limit_in_bytes",
         "cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us", "cpu/cpu.shares", "pids/pids.max",
         "cpuset/cpuset.cpus", "cpuset.cpus.effective")
        show_content(text("limit %s", name), text("/sys/fs/cgroup/%s", name));
}

static void network(void) {
    struct utsname names;
    uname(&names);
    printf("hostname\t%s\ndomainname\t%s\n", names.nodename, names.domainname);
    show_content("hostname in /etc", "/etc/hostname");
    char *rest = content("/etc/resolv.conf"), *line, *name;
    while ((line = strsep(&rest, "\n")))
        if ((name = strsep(&line, " ")) && line && *name != '#') printf("resolver %s\t%s\n", name, line);
    rest = content("/etc/hosts");
    while ((line = strsep(&rest, "\n")))
        for (char *address = strsep(&line, " \t"); (name = strsep(&line, " \t"));)
            printf("host %s\t%s\n", name, address);
    struct ifaddrs *each;
    if (getifaddrs(&each)) abort();
    for (; each; each = each->ifa_next) {
        name = each->ifa_name;
        int family = each->ifa_addr ? each->ifa_addr->sa_family : AF_PACKET;
        if (family == AF_INET)
            printf("address %s\t%s\n", name, inet_ntoa(((struct sockaddr_in *)each->ifa_addr)->sin_addr));
        if (family == AF_INET6) printf("interface %s ipv6\tyes\n", name);
        if (family != AF_PACKET) continue;
        printf("interface %s\t%x\n", name, each->ifa_flags & (IFF_UP | IFF_BROADCAST | IFF_MULTICAST));
        show_content(text("interface %s mtu", name), text("/sys/class/net/%s/mtu", name));
    }
    printf("default route\t%d\n", !!strstr(content("/proc/net/route"), "eth0\t00000000"));
    EACH(pattern, "net/ipv4/ip_*", "net/ipv4/ping_*", "net/ipv4/tcp_keepalive_*", "net/core/somaxconn",
         "net/unix/*", "net/ipv6/bindv6only", "net/ipv6/conf/*/disable_ipv6", "kernel/shm???",
         "kernel/msgm??", "kernel/sem", "fs/mqueue/*")
        for_matches(text("/proc/sys/%s", pattern), show_sysctl);
}

int main(void) {
    descriptors();  // First, before the probe opens any.
    terminal();
    process();
    EACH(pattern, "/", "/*", "/.[!.]*", "/etc/*", "/dev/*", "/sys/fs/cgroup", "/run/*", "/run/.[!.]*")
        for_matches(pattern, show_file);
    show_file(getcwd(NULL, 0));
    mounts();
    network();
    calls();
    printf("end\t\n");
}
