/* The process's threads: started with the first model, stopped with the last, drained for a fork.
 */
#include "base/error.h"
#include "base/util.h"
#include "engine/engine.h"
#include "os/os.h"

#include <sched.h>
#include <signal.h>

struct tw_pool tw_pool = {.lock = PTHREAD_MUTEX_INITIALIZER,
                          .queue = TAILQ_HEAD_INITIALIZER(tw_pool.queue),
                          .components = TAILQ_HEAD_INITIALIZER(tw_pool.components),
                          .seat = {.fd = -1}};

/* Taken before the pool's lock, and held while threads are joined without that one. */
static pthread_mutex_t lifecycle = PTHREAD_MUTEX_INITIALIZER;
static unsigned users; /* under that one: models, from when opening begins until closing ends */
static bool complete;  /* all threads run */

_Thread_local bool tw_pool_is_held;

void tw_pool_lock(void) {
    assert(!tw_pool_is_held);
    pthread_mutex_lock(&tw_pool.lock);
    tw_pool_is_held = true;
}

static void unlock_untidy(void) {
    assert(tw_pool_is_held);
    tw_pool_is_held = false;
    pthread_mutex_unlock(&tw_pool.lock);
}

void tw_pool_unlock(void) {
    tw_tidy();
    unlock_untidy();
}

static void make_conditions(void) {
    pthread_condattr_t monotonic;
    pthread_condattr_init(&monotonic);
    pthread_condattr_setclock(&monotonic, CLOCK_MONOTONIC);
    pthread_cond_init(&tw_pool.work, &monotonic);
    pthread_cond_init(&tw_pool.changed, &monotonic);
    pthread_cond_init(&tw_pool.tick, &monotonic);
    pthread_condattr_destroy(&monotonic);
}

/* A direct read into private memory that is in flight during a fork can land in the wrong copy. */
static void before_fork(void) {
    pthread_mutex_lock(&lifecycle);
    tw_pool_lock();
    tw_pool.forking = true;
    while (tw_pool.running) {
        pthread_cond_wait(&tw_pool.changed, &tw_pool.lock);
    }
}

static void after_fork(void) {
    tw_pool.forking = false;
    pthread_cond_broadcast(&tw_pool.work);
    pthread_cond_broadcast(&tw_pool.changed);
    pthread_mutex_unlock(&lifecycle);
    tw_pool_unlock();
}

/* The child gives up the window's free pages at once, or the parent would copy them as it reads. */
static void after_fork_in_child(void) {
    make_conditions();
    tw_pool.started = 0;
    complete = false;
    tw_seat_leave(&tw_pool.seat);
    tw_forget_other_threads();
    tw_model *model;
    LIST_FOREACH (model, &tw_pool.models, link) {
        assert(!model->running && !model->busy_bounces); /* invariant 7 */
        /* The spill files are shared with the parent, which alone may add to them. */
        tw_narrow_stop(model);
        tw_window_rest(model);
    }
    after_fork();
}

static unsigned reader_count(void) {
    cpu_set_t cpus;
    int count = sched_getaffinity(0, sizeof cpus, &cpus) == 0 ? CPU_COUNT(&cpus) : TW_MOST_READERS;
    return (unsigned)tw_min(tw_max((uint64_t)count / 2, 4), TW_MOST_READERS);
}

/* The threads block signals, so that a handler runs on one of the caller's; but a fault in a
 * mapping must reach its handler. */
static int start_threads(void) {
    sigset_t blocked, before;
    sigfillset(&blocked);
    sigdelset(&blocked, SIGBUS);
    sigdelset(&blocked, SIGSEGV);
    pthread_sigmask(SIG_SETMASK, &blocked, &before);
    int cause = 0;
    for (unsigned wanted = reader_count() + 1; !cause && tw_pool.started < wanted;) {
        pthread_t *thread = &tw_pool.threads[tw_pool.started];
        bool first = tw_pool.started == 0;
        cause = tw_os.pthread_create(thread, NULL, first ? tw_monitor_run : tw_reader_run, NULL);
        if (!cause) {
            pthread_setname_np(*thread, first ? "tw-monitor" : "tw-reader");
            tw_pool.started++;
        }
    }
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return cause;
}

static tw_status start(tw_error *err) {
    if (complete) {
        return TW_OK;
    }
    if (!tw_pool.host) {
        TW_TRY(tw_host_open(NULL, &tw_pool.host, err));
    }
    if (tw_pool.seat.fd < 0) {
        tw_limits limits = TW_INIT(tw_limits);
        TW_TRY(tw_limits_read(NULL, &limits, err));
        tw_pool.seat = tw_seat_take(&limits);
    }
    tw_pool.asleep = true;
    int cause = start_threads();
    if (cause) {
        return TW_FAIL(err, TW_ERR_SYSTEM,
                       "cannot start a thread: %s. Check `ulimit -u` and the container's limit on "
                       "processes",
                       strerror(cause));
    }
    complete = true;
    return TW_OK;
}

static void stop(void) {
    tw_pool.stopping = true;
    pthread_cond_broadcast(&tw_pool.work);
    pthread_cond_broadcast(&tw_pool.tick);
    unlock_untidy();
    for (unsigned i = 0; i < tw_pool.started; i++) {
        pthread_join(tw_pool.threads[i], NULL);
    }
    tw_pool_lock();
    tw_pool.started = 0;
    tw_pool.stopping = complete = false;
    tw_seat_leave(&tw_pool.seat);
    tw_host_close(tw_pool.host);
    tw_pool.host = NULL;
}

static void prepare_once(void) {
    make_conditions();
    pthread_atfork(before_fork, after_fork, after_fork_in_child);
}

void tw_pool_join(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, prepare_once);
    pthread_mutex_lock(&lifecycle);
    users++;
    pthread_mutex_unlock(&lifecycle);
}

void tw_pool_leave(void) {
    pthread_mutex_lock(&lifecycle);
    if (--users == 0) {
        tw_pool_lock();
        stop();
        unlock_untidy();
    }
    pthread_mutex_unlock(&lifecycle);
}

tw_status tw_pool_wake(tw_model *model, tw_error *err) {
    TW_TRY(start(err));
    tw_monitor_note_use(model);
    if (!tw_pool.asleep) {
        return TW_OK;
    }
    tw_pool.asleep = false;
    pthread_cond_signal(&tw_pool.tick);
    return tw_monitor_sample(err);
}

void tw_pool_wait(pthread_cond_t *condition, double seconds) {
    if (tw_tidy()) {
        return;
    }
    double until = tw_now() + seconds;
    struct timespec deadline = {.tv_sec = (time_t)until};
    deadline.tv_nsec = (long)((until - (double)deadline.tv_sec) * 1e9);
    pthread_cond_timedwait(condition, &tw_pool.lock, &deadline);
}

void tw_pool_begin_io(tw_model *model) {
    if (model) {
        model->running++;
    }
    tw_pool.running++;
    unlock_untidy();
}

void tw_pool_end_io(tw_model *model) {
    tw_pool_lock();
    bool closable = model && --model->running == 0 && model->closed;
    if ((--tw_pool.running == 0 && tw_pool.forking) || closable) {
        pthread_cond_broadcast(&tw_pool.changed);
    }
}
