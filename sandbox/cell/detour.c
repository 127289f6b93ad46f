/* Has a child make its call again with the real path of a redirected file. No broker can change
 * directory or start a program for it, so this sets its registers, as a debugger would. It grants
 * nothing: the new call is judged like any other. */
#include <elf.h>
#include <pthread.h>
#include <stddef.h>
#include <sys/mman.h>
#include <sys/ptrace.h>
#include <sys/uio.h>
#include <sys/wait.h>

#include "broker.h"

/* Places in the kernel's user_regs_struct. */
#ifdef __x86_64__
enum { WORDS = 27, NUMBER = 10, RESULT = 10, FIRST_NUMBER = 15, PC = 16, CALL_BYTES = 2 };
static const int arguments[] = {14, 13, 12, 7, 9, 8};
#else
enum { WORDS = 34, NUMBER = 8, RESULT = 0, PC = 32, CALL_BYTES = 4 };
static const int arguments[] = {0, 1, 2, 3, 4, 5};
#endif

enum { ERESTARTNOINTR = 513, AT_CALL = SIGTRAP | 0x80, LINE_BYTES = 256, MAX_WORDS = 1 << 17 };

struct registers {
    uint64_t word[WORDS];
};

/* What is put into the child's memory. For a script, `words` are its interpreter's arguments, and
 * the first `own_words` of them are offsets into this. */
struct detour {
    size_t size, own_words;
    bool is_exec;
    char path[PATH_MAX], line[LINE_BYTES];
    uint64_t words[];
};

/* Held while a thread is traced, whose stops the reaper would otherwise take. */
static pthread_mutex_t tracing = PTHREAD_MUTEX_INITIALIZER;

pid_t reap(int *status) {
    if (pthread_mutex_trylock(&tracing) != 0)
        return 0;
    pid_t changed = waitpid(-1, status, WNOHANG | WUNTRACED);
    pthread_mutex_unlock(&tracing);
    return changed;
}

static bool trace(long request, pid_t thread, long first, uintptr_t second) {
    return syscall(SYS_ptrace, request, thread, first, second) == 0;
}

static bool move_registers(long request, pid_t thread, struct registers *registers) {
    struct iovec place = {registers, sizeof *registers};
    return trace(request, thread, NT_PRSTATUS, (uintptr_t)&place);
}

/* Why it stopped. 0 if it ended, which is left for the reaper. */
static int next_stop(pid_t thread) {
    siginfo_t how = {0};
    waitid(P_PID, (id_t)thread, &how, WSTOPPED | WEXITED | WNOWAIT | __WALL);
    return how.si_code == CLD_TRAPPED ? how.si_status : 0;
}

/* Makes the call that the registers are about to make. */
static long run_call(pid_t thread, struct registers registers) {
    bool is_alive = move_registers(PTRACE_SETREGSET, thread, &registers);
    for (int edges = 0, why = 0; is_alive && edges < 2; edges += why == AT_CALL)
        is_alive = trace(PTRACE_SYSCALL, thread, 0, why < AT_CALL ? (uintptr_t)why : 0) &&
                   (why = next_stop(thread));
    is_alive = is_alive && move_registers(PTRACE_GETREGSET, thread, &registers);
    return is_alive ? (long)registers.word[RESULT] : -ESRCH;
}

static long run_other(pid_t thread, struct registers registers, long number, const long given[6]) {
    registers.word[NUMBER] = (uint64_t)number;
    for (size_t at = 0; at < COUNT(arguments); at++)
        registers.word[arguments[at]] = (uint64_t)given[at];
    return run_call(thread, registers);
}

/* `now` is about to make the call, and becomes what the thread goes on with. */
static void steer(const struct call *call, struct detour *detour, struct registers *now) {
    long size = (long)detour->size;
    long base = run_other(call->thread, *now, SYS_mmap,
                          (long[6]){0, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1});
    struct registers changed = *now;
    int at = now->word[arguments[0]] == (uint64_t)call->path ? 0 : 1;
    changed.word[arguments[at]] = (uint64_t)base + offsetof(struct detour, path);
    if (detour->own_words)
        changed.word[arguments[at + 1]] = (uint64_t)base + offsetof(struct detour, words);
    for (size_t word = 0; word < detour->own_words; word++)
        detour->words[word] += (uint64_t)base;
    struct iovec near = {detour, detour->size}, far = {(void *)base, detour->size};
    bool is_ready = base > 0 && process_vm_writev(call->thread, &near, 1, &far, 1, 0) == size;
    if (is_ready && detour->is_exec) {
        *now = changed;
        return;
    }
    long result = is_ready ? run_call(call->thread, changed) : -ENOMEM;
    run_other(call->thread, *now, SYS_munmap, (long[6]){base, size});
    now->word[RESULT] = (uint64_t)result;
    now->word[PC] += CALL_BYTES;
}

static long take_detour(struct job *job) {
    pid_t thread = job->call.thread;
    struct detour *detour = job->held;
    if (!trace(PTRACE_SEIZE, thread, 0, PTRACE_O_TRACESYSGOOD)) {
        emit((struct record){"no detour", .text = detour->path});
        return -EACCES;
    }
    struct registers now;
    uint64_t blocked = 0, all = ~(uint64_t)0;
    pthread_mutex_lock(&tracing);
    bool is_stopping = is_waiting(job->call.id) && trace(PTRACE_INTERRUPT, thread, 0, 0);
    if (is_stopping)
        answer(job->call.id, -ERESTARTNOINTR);
    if (is_stopping && next_stop(thread) && move_registers(PTRACE_GETREGSET, thread, &now) &&
        trace(PTRACE_GETSIGMASK, thread, sizeof all, (uintptr_t)&blocked)) {
#ifdef __x86_64__
        /* arm64 has by now gone back to the call by itself. */
        now.word[NUMBER] = now.word[FIRST_NUMBER];
        now.word[FIRST_NUMBER] = all;
        now.word[PC] -= CALL_BYTES;
#endif
        trace(PTRACE_SETSIGMASK, thread, sizeof all, (uintptr_t)&all);
        steer(&job->call, detour, &now);
        move_registers(PTRACE_SETREGSET, thread, &now);
        trace(PTRACE_SETSIGMASK, thread, sizeof all, (uintptr_t)&blocked);
    }
    trace(PTRACE_DETACH, thread, 0, 0);
    pthread_mutex_unlock(&tracing);
    kill(getpid(), SIGCHLD);
    return ANSWERED;
}

/* Takes over `detour`. */
static long begin(const struct call *call, struct detour *detour, const struct place *place) {
    if (detour && place->status.st_mode &&
        format(detour->path, sizeof detour->path, "%s%s", place->path, place->has_slash ? "/" : ""))
        return do_later(&(struct job){take_detour, *call, .file = -1, .link = -1, .held = detour});
    long error = !detour ? -ENOMEM : place->status.st_mode ? -ENAMETOOLONG : why_absent(place);
    free(detour);
    return error;
}

static struct detour *new_detour(size_t words, bool is_exec) {
    size_t size = sizeof(struct detour) + words * sizeof(uint64_t);
    struct detour *detour = calloc(1, size);
    if (detour)
        *detour = (struct detour){size, .is_exec = is_exec};
    return detour;
}

long call_again_at(const struct call *call, const struct place *place) {
    return begin(call, new_detour(0, false), place);
}

/* Splits a #! line as the kernel does, into at most two words. Returns how many. */
static size_t split_line(char *line, char *words[2]) {
    char *end = line + strcspn(line, "\n");
    while (end > line && strchr(" \t", end[-1]))
        end--;
    *end = '\0';
    if (!starts_with(line, "#!"))
        return 0;
    words[0] = line + 2 + strspn(line + 2, " \t");
    char *gap = words[0] + strcspn(words[0], " \t");
    words[1] = gap + strspn(gap, " \t");
    *gap = '\0';
    return words[1] > gap ? 2 : 1;
}

/* The kernel would look for an interpreter without the broker, so a script's is started here. */
long start_at(const struct call *call, const struct place *place) {
    char line[LINE_BYTES] = "", *words[2];
    bool may_be_script = has_entered_redirect() && S_ISREG(place->status.st_mode) &&
                         place->status.st_mode & 0111 && !(call->flags & AT_EMPTY_PATH);
    CLOSED int file = may_be_script ? open_exact(AT_FDCWD, place->path, O_NONBLOCK, 0) : -1;
    size_t own = file >= 0 && read(file, line, sizeof line - 1) > 0 ? split_line(line, words) : 0;
    PLACE(program);
    if (!own || spell(call, AT_FDCWD, words[0], &program) || resolve(call, FOLLOW, &program) ||
        !(program.is_redirected || place->is_redirected))
        return place->is_redirected ? begin(call, new_detour(0, true), place) : CONTINUE;

    /* With the zero that ends them. */
    size_t count = 0;
    for (uint64_t word = 1; word && count < MAX_WORDS; count++)
        if (read_memory(call, call->buffer + (long)(count * sizeof word), &word, sizeof word) < 0)
            return -EFAULT;
    struct detour *detour = new_detour(own + count + 1, true);
    if (detour) {
        memcpy(detour->line, line, sizeof line);
        for (; detour->own_words < own; detour->own_words++)
            detour->words[detour->own_words] =
                offsetof(struct detour, line) + (size_t)(words[detour->own_words] - line);
        read_memory(call, call->buffer, detour->words + own, count * sizeof(uint64_t));
        detour->words[own] = (uint64_t)call->path;
    }
    return begin(call, detour, &program);
}
