"""The default allow list. Any other call gives EPERM, or ENOSYS if it is newer than the list."""

import errno
from collections.abc import Set

from asynccontainer.isolators.privileges.filters import OTHER_ARCHITECTURES, Condition, Filter, Rule
from asynccontainer.isolators.privileges.programs import ALLOW, ERRNO, NOT_IMPLEMENTED

_ALLOWED = {
    "descriptors": """
        close close_range copy_file_range dup dup2 dup3 fadvise64 fallocate fcntl fdatasync flock
        fsync ioctl lseek pipe pipe2 pread64 preadv preadv2 pwrite64 pwritev pwritev2 read
        readahead readv sendfile splice sync sync_file_range syncfs tee vmsplice write writev
        io_cancel io_destroy io_getevents io_pgetevents io_setup io_submit cachestat""",
    "files": """
        access chdir chmod chown creat faccessat faccessat2 fchdir fchmod fchmodat fchmodat2 fchown
        fchownat fstat fstatfs ftruncate futimesat getcwd getdents getdents64 lchown link linkat
        lstat mkdir mkdirat mknod mknodat name_to_handle_at newfstatat open openat openat2 readlink
        readlinkat rename renameat renameat2 rmdir stat statfs statx symlink symlinkat truncate
        umask unlink unlinkat utime utimensat utimes listmount statmount""",
    "extended attributes": """
        getxattr fgetxattr lgetxattr getxattrat listxattr flistxattr llistxattr listxattrat
        setxattr fsetxattr lsetxattr setxattrat removexattr fremovexattr lremovexattr
        removexattrat""",
    "waiting": """
        epoll_create epoll_create1 epoll_ctl epoll_pwait epoll_pwait2 epoll_wait eventfd eventfd2
        futex futex_requeue futex_wait futex_waitv futex_wake get_robust_list set_robust_list
        inotify_add_watch inotify_init inotify_init1 inotify_rm_watch poll ppoll pselect6 select""",
    "memory": """
        brk madvise map_shadow_stack membarrier memfd_create memfd_secret mincore mlock mlock2
        mlockall mmap mprotect mremap mseal msync munlock munlockall munmap pkey_alloc pkey_free
        pkey_mprotect remap_file_pages""",
    # CUDA and NCCL place host buffers near their GPU. The kernel keeps them within the cpuset.
    "NUMA": "get_mempolicy getcpu mbind move_pages set_mempolicy set_mempolicy_home_node",
    "processes": """
        arch_prctl execve execveat exit exit_group fork getpgid getpgrp getpid getppid getrlimit
        getrusage getsid gettid pidfd_open prctl prlimit64 process_mrelease restart_syscall rseq
        set_tid_address setpgid setrlimit setsid vfork wait4 waitid""",
    # For debuggers, MPI and CUDA's sharing of memory. The kernel's check for tracing guards each.
    "other processes": "kcmp pidfd_getfd process_vm_readv process_vm_writev ptrace",
    "scheduling": """
        getpriority ioprio_get ioprio_set sched_get_priority_max sched_get_priority_min
        sched_getaffinity sched_getattr sched_getparam sched_getscheduler sched_rr_get_interval
        sched_setaffinity sched_setattr sched_setparam sched_setscheduler sched_yield
        setpriority""",
    "signals": """
        kill pause pidfd_send_signal rt_sigaction rt_sigpending rt_sigprocmask rt_sigqueueinfo
        rt_sigreturn rt_sigsuspend rt_sigtimedwait rt_tgsigqueueinfo sigaltstack signalfd signalfd4
        tgkill tkill""",
    "identity": """
        capget capset getegid geteuid getgid getgroups getresgid getresuid getuid setfsgid setfsuid
        setgid setgroups setregid setresgid setresuid setreuid setuid""",
    "confining itself": """
        landlock_add_rule landlock_create_ruleset landlock_restrict_self seccomp""",
    # Adjusting the clock still takes SYS_TIME; without it these two only read.
    "time": """
        adjtimex clock_adjtime alarm clock_getres clock_gettime clock_nanosleep getitimer
        gettimeofday nanosleep setitimer time timer_create timer_delete timer_getoverrun
        timer_gettime timer_settime timerfd_create timerfd_gettime timerfd_settime times""",
    "sockets": """
        accept accept4 bind connect getpeername getsockname getsockopt listen recvfrom recvmmsg
        recvmsg sendmmsg sendmsg sendto setsockopt shutdown socketpair""",
    "System V and POSIX IPC": """
        mq_getsetattr mq_notify mq_open mq_timedreceive mq_timedsend mq_unlink msgctl msgget msgrcv
        msgsnd semctl semget semop semtimedop shmat shmctl shmdt shmget""",
    "the system": "getrandom sysinfo uname",
    "32-bit programs": """
        _llseek _newselect chown32 clock_adjtime64 clock_getres_time64 clock_gettime64
        clock_nanosleep_time64 fadvise64_64 fchown32 fcntl64 fstat64 fstatat64 fstatfs64
        ftruncate64 futex_time64 get_thread_area getegid32 geteuid32 getgid32 getgroups32
        getresgid32 getresuid32 getuid32 io_pgetevents_time64 lchown32 lstat64 mmap2
        mq_timedreceive_time64 mq_timedsend_time64 ppoll_time64 pselect6_time64 recv
        recvmmsg_time64 rt_sigtimedwait_time64 sched_rr_get_interval_time64 semtimedop_time64 send
        sendfile64 set_thread_area setfsgid32 setfsuid32 setgid32 setgroups32 setregid32
        setresgid32 setresuid32 setreuid32 setuid32 sigaction sigprocmask sigreturn stat64 statfs64
        timer_gettime64 timer_settime64 timerfd_gettime64 timerfd_settime64 truncate64 ugetrlimit
        utimensat_time64 waitpid arm_fadvise64_64 arm_sync_file_range breakpoint cacheflush
        set_tls""",
}

_WITH_CAPABILITY = {
    "BPF": "bpf",
    "DAC_READ_SEARCH": "open_by_handle_at",
    "PERFMON": "perf_event_open",
    "SYSLOG": "syslog",
    "SYS_ADMIN": """
        bpf clone clone3 fanotify_init fanotify_mark fsconfig fsmount fsopen fspick mount
        mount_setattr move_mount open_tree perf_event_open pivot_root quotactl quotactl_fd
        setdomainname sethostname setns syslog umount umount2 unshare""",
    "SYS_BOOT": "reboot",
    "SYS_CHROOT": "chroot",
    "SYS_MODULE": "delete_module finit_module init_module",
    "SYS_NICE": "migrate_pages",
    "SYS_PACCT": "acct",
    "SYS_PTRACE": "process_madvise userfaultfd",
    "SYS_RAWIO": "ioperm iopl",
    "SYS_TIME": "clock_settime clock_settime64 settimeofday stime",
    "SYS_TTY_CONFIG": "vhangup",
}
RELEVANT_CAPABILITIES = frozenset(_WITH_CAPABILITY)

# Mount, cgroup, UTS, IPC, user, pid and network. In `clone`, the flag for time is a signal's bit.
_NEW_NAMESPACES = 0x7E02_0000
_NEW_TIME_NAMESPACE = 0x80
# All but AF_ALG (38), a door to the kernel's cryptography, and AF_VSOCK (40), to the hypervisor.
_SOCKET_FAMILIES = [Condition(0, "LT", 38), *(Condition(0, "EQ", n) for n in (39, 43, 44))]
# Linux and 32-bit Linux, each also with an old uname or a fixed address layout; and the query.
_PERSONALITIES = (0, 0x8, 0x2_0000, 0x2_0008, 0x4_0000, 0x4_0008, 0xFFFF_FFFF)


def default_filter(capabilities: Set[str]) -> Filter:
    """The default filter for a container with these capabilities."""
    groups = [*_ALLOWED.values(), *(_WITH_CAPABILITY[name] for name in sorted(capabilities))]
    rules = [Rule(" ".join(groups).split(), ALLOW)]
    rules += [Rule(["socket"], ALLOW, [family]) for family in _SOCKET_FAMILIES]
    rules += [Rule(["personality"], ALLOW, [Condition(0, "EQ", each)]) for each in _PERSONALITIES]
    if "SYS_ADMIN" not in capabilities:
        every_namespace = _NEW_NAMESPACES | _NEW_TIME_NAMESPACE
        rules += [
            Rule(["clone"], ALLOW, [Condition(0, "MASKED_EQ", _NEW_NAMESPACES)]),
            Rule(["unshare"], ALLOW, [Condition(0, "MASKED_EQ", every_namespace)]),
            # Its flags are in memory, where no filter can look. On ENOSYS, libc uses clone.
            Rule(["clone3"], NOT_IMPLEMENTED),
        ]
    return Filter(ERRNO | errno.EPERM, rules, OTHER_ARCHITECTURES[:1])
