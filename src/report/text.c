/* A plan's report, as people read it. */
#include "base/util.h"
#include "report/report.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#define SIZE(bytes) (tw_size_format(bytes).text)
#define MOST_NAME_BYTES 64

static void put_budget(const tw_report *report, FILE *to) {
    if (report->options.host_budget) {
        fprintf(to, "budget     %s of host memory, as asked", SIZE(report->plan.budget));
    } else {
        tw_limits limits = report->limits;
        fprintf(to, "limit      %s, set by %s\n", SIZE(limits.limit),
                tw_without_path(limits.source));
        fprintf(to, "budget     %s: the %s that is available, less a margin",
                SIZE(report->plan.budget), SIZE(report->limits.available));
    }
    if (report->options.ranks > 1) {
        fprintf(to, ", for %u ranks together", report->options.ranks);
    }
    if (report->plan.device_budget) {
        fprintf(to, "; %s of VRAM", SIZE(report->plan.device_budget));
    }
    fputs("\n\n", to);
}

static void put_part(const tw_report *report, const tw_component_sums *part, int width, FILE *to) {
    char name[MOST_NAME_BYTES];
    fprintf(to, "%-*s %10s", width, tw_text_escape(part->name, name, sizeof name),
            SIZE(part->weights));
    /* Each share ends where its running total does, so that they add up to 100. */
    uint64_t total = 0, before = 0, shown = 0;
    for (int home = 0; home < TW_HOME_COUNT; home++) {
        total += part->shares[home];
    }
    for (int home = report->plan.device_budget ? TW_HOME_DEVICE : TW_HOME_RAM; home >= 0; home--) {
        before += part->shares[home];
        uint64_t percent = total ? (uint64_t)(100.0 * (double)before / (double)total + 0.5) : 0;
        fprintf(to, " %9" PRIu64 "%%", percent - shown);
        shown = percent;
    }
    fputc('\n', to);
}

static void put_homes(const tw_report *report, FILE *to) {
    size_t width = strlen("component");
    for (size_t i = 0; i < report->part_count; i++) {
        char name[MOST_NAME_BYTES];
        width = tw_max(width, strlen(tw_text_escape(report->parts[i].name, name, sizeof name)));
    }
    fprintf(to, "%-*s %10s%s %10s %10s %10s\n", (int)width, "component", "weights",
            report->plan.device_budget ? "    in VRAM" : "", "in RAM", "page cache", "on disk");
    for (size_t i = 0; i < report->part_count; i++) {
        put_part(report, &report->parts[i], (int)width, to);
    }
    if (report->part_count != 1) {
        put_part(report, &report->total, (int)width, to);
    }
    if (report->stored != report->total.weights) {
        fprintf(to, "In their files, these weights take %s.\n", SIZE(report->stored));
    }
    fputc('\n', to);
}

static void put_reads(const tw_report *report, const char *label, uint64_t bytes, FILE *to) {
    fprintf(to, "%-10s reads ", label);
    if (bytes == 0) {
        fputs("nothing from disk, after the first\n", to);
    } else if (report->disk_rate == 0) {
        fprintf(to, "%s from disk, whose speed was not measured\n", SIZE(bytes));
    } else {
        /* Integers only: %f would follow the host program's locale. */
        uint64_t hundredths = bytes / tw_max(report->disk_rate / 100, 1) + 1;
        fprintf(to, "%s: about %" PRIu64 ".%02" PRIu64 " s on this disk, at %s/s\n", SIZE(bytes),
                hundredths / 100, hundredths % 100, SIZE(report->disk_rate));
    }
}

static void put_token(const tw_report *report, FILE *to) {
    if (!report->knows_chances) {
        fputs("a token    reads only the experts that it uses; the config does not say how many\n",
              to);
        return;
    }
    put_reads(report, "a token", report->plan.read_per_token, to);
    if (report->plan.device_budget) {
        fprintf(to, "           and copies %s to the GPU\n", SIZE(report->plan.copy_per_token));
    }
    fputs("           if all experts are equally likely; favourites make it less\n", to);
}

static void put_costs(const tw_report *report, FILE *to) {
    const tw_plan *plan = &report->plan;
    fprintf(to, "minimum    %s, the smallest host budget that works\n", SIZE(plan->floor));
    fprintf(to, "memory     %s in RAM and %s of prefetch buffer%s\n", SIZE(plan->ram),
            SIZE(plan->window), report->options.ranks > 1 ? ", in each rank" : "");
    fprintf(to, "           %s of page cache, which the kernel can evict\n", SIZE(plan->mapped));
    if (report->plan.device_budget) {
        fprintf(to, "VRAM       %s of weights and %s of prefetch buffer; a pass copies %s\n",
                SIZE(plan->device), SIZE(plan->device_window), SIZE(plan->copy_per_pass));
    }
    put_reads(report, plan->experts ? "a prompt" : "a pass", plan->read_per_pass, to);
    if (plan->experts && (plan->read_per_pass || plan->copy_per_pass)) {
        put_token(report, to);
    }
    if (plan->spill) {
        fprintf(to, "spill      %s of temporary files, which make later reads smaller\n\n",
                SIZE(plan->spill));
    } else {
        fputs("spill      no disk space is needed\n\n", to);
    }
}

static const char *fate(const tw_report *report, tw_way way) {
    if (report->ways[way] > report->room) {
        return "killed";
    }
    uint64_t converted = report->ways[TW_WAY_PLAIN] / report->options.ranks;
    uint64_t mapped = report->total.weights - converted;
    return way == TW_WAY_PLAIN && report->ways[way] + mapped > report->room
               ? "runs, but rereads its files on every pass"
               : "fits";
}

static void put_ways(const tw_report *report, FILE *to) {
    fprintf(to, "Without tensorweir, in %s of host memory", SIZE(report->room));
    if (report->options.ranks > 1) {
        fprintf(to, " for %u ranks", report->options.ranks);
    }
    fputs(":\n", to);
    for (tw_way way = 0; way < TW_WAY_COUNT; way++) {
        fprintf(to, "  %-30s %10s  %s\n", tw_way_names[way], SIZE(report->ways[way]),
                fate(report, way));
    }
    fputc('\n', to);
}

static void put_verdict(const tw_report *report, FILE *to) {
    fputs("These figures are for weights: activations come on top.\n", to);
    if (report->asked.estimate) {
        fputs("The verdict is an estimate: headers do not show what a class fuses or keeps in "
              "fp32.\n",
              to);
    }
    if (!report->plan.fits) {
        fprintf(to, "verdict    does not fit: %s\n", report->refusal.message);
    } else {
        fprintf(to, "verdict    fits%s\n", report->plan.read_per_pass ? ", by streaming" : "");
    }
}

char *tw_report_text(const tw_report *report) {
    char *text = NULL;
    size_t length;
    FILE *to = open_memstream(&text, &length);
    if (!to) {
        return NULL;
    }
    put_budget(report, to);
    put_homes(report, to);
    put_costs(report, to);
    put_ways(report, to);
    put_verdict(report, to);
    bool written = !ferror(to);
    if (fclose(to) != 0 || !written) {
        free(text);
        return NULL;
    }
    return text;
}
