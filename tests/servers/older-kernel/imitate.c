// A library for LD_PRELOAD that makes this kernel look like Linux 4.18, as far as sidefs can tell by trying.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <linux/filter.h>
#include <linux/fuse.h>
#include <linux/seccomp.h>
#include <linux/stat.h>
#include <stddef.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

// Every call from number 424 on came with Linux 5.1 or later, on all architectures.
constexpr unsigned FIRST_NEWER_CALL = 424;
constexpr unsigned FUSE_MINOR = 27;
constexpr unsigned FUSE_FLAGS = (FUSE_ABORT_ERROR << 1) - 1;
// STATX_MNT_ID and all that came after it.
constexpr unsigned NEWER_STATX_FIELDS = ~0xfffu;

static long (*real_syscall)(long, ...);

// The filter is inherited, so only the process that has the variable installs it. That one must be root's, since
// `no_new_privs` would disarm `fusermount3`. A filter cannot blank a field, so `statx` fails where 4.18 leaves one out.
[[gnu::constructor]] static void start() {
    real_syscall = dlsym(RTLD_NEXT, "syscall");
    if (getenv("INSTALL_FILTER") == nullptr) return;
    unsetenv("INSTALL_FILTER");
    struct sock_filter filter[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JGE | BPF_K, FIRST_NEWER_CALL, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | ENOSYS),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_statx, 0, 3),
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, args[3])),
        BPF_JUMP(BPF_JMP | BPF_JSET | BPF_K, NEWER_STATX_FIELDS, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EINVAL),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    struct sock_fprog program = {sizeof filter / sizeof *filter, filter};
    if (prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program) != 0) abort();
}

// sidefs's `read` goes through here. What the kernel offers in FUSE_INIT is cut down to what 4.18 does.
long syscall(long number, long a, long b, long c, long d, long e, long f) {
    long result = real_syscall(number, a, b, c, d, e, f);
    struct {
        struct fuse_in_header header;
        struct fuse_init_in init;
    } *request = (void *)b;
    if (number == SYS_read && result == sizeof *request && request->header.len == sizeof *request &&
        request->header.opcode == FUSE_INIT) {
        request->init.minor = FUSE_MINOR;
        request->init.flags &= FUSE_FLAGS;
        request->init.flags2 = 0;
    }
    return result;
}
