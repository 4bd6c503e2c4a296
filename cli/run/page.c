/* The --report page: one file with no script, which loads nothing. */
#include "run/account.h"

#include <string.h>
#include <time.h>

enum {
    LEFT = 72,
    TOP = 24,
    WIDTH = 800,
    HEIGHT = 280,
    TICKS = 4
};

static const char *const colours[KIND_COUNT] = {"#2b6cb0", "#dd8a1c", "#805ad5", "#a0aec066"};

static const char head[] =
    "<!doctype html>\n<html lang=\"en\">\n<meta charset=\"utf-8\">\n"
    "<meta http-equiv=\"Content-Security-Policy\" "
    "content=\"default-src 'none'; style-src 'unsafe-inline'\">\n"
    "<meta name=\"viewport\" content=\"width=device-width, initial-scale=1\">\n"
    "<title>tensorweir run</title>\n<style>\n"
    ":root { color-scheme: light dark; font: 15px/1.5 system-ui, sans-serif }\n"
    "body { max-width: 60rem; margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere }\n"
    "h1 { font-size: 1.4rem } h1::first-letter { text-transform: uppercase }\n"
    "h2 { font-size: 1rem; margin: 1.5rem 0 .3rem } .bad { color: #d63a3a }\n"
    "pre { white-space: pre-wrap; background: #8882; padding: .6rem; max-height: 9rem; "
    "overflow: auto }\n"
    "th { text-align: left; vertical-align: top; white-space: nowrap; padding-right: 1rem }\n"
    "figure { margin: 0 } figcaption span { margin-left: 1rem; white-space: nowrap }\n"
    "i { display: inline-block; width: .8em; height: .8em; margin-right: .3em }\n"
    "svg text { fill: currentColor; font-size: 13px } footer { margin-top: 1.5rem; opacity: .7 }\n"
    "</style>\n";

static void put_text(const char *text, FILE *to) {
    char safe[8192];
    for (const char *at = tw_text_escape(text, safe, sizeof safe); *at; at++) {
        if (strchr("<>&\"'", *at)) {
            fprintf(to, "&#%d;", *at);
        } else {
            fputc(*at, to);
        }
    }
}

static double height_of(const account *story, uint64_t bytes) {
    return TOP + HEIGHT * (1 - (double)bytes / (double)story->top);
}

/* One band, between the kinds below `which` and those with it. */
static void put_band(const account *story, kind which, FILE *to) {
    const history *course = story->course;
    fprintf(to, "<polygon fill=\"%s\" points=\"", colours[which]);
    for (size_t step = 0; step < 2 * course->count; step++) {
        bool upper = step < course->count;
        size_t i = upper ? step : 2 * course->count - 1 - step;
        const memory *use = &course->points[i];
        uint64_t bytes = memory_up_to(use, which) - (upper ? 0 : use->bytes[which]);
        double x = course->count > 1 ? (double)i / (double)(course->count - 1) : 0;
        fprintf(to, "%.1f,%.1f ", LEFT + WIDTH * x, height_of(story, bytes));
    }
    fputs("\"/>\n", to);
}

static void put_axes(const account *story, FILE *to) {
    for (int tick = 0; tick <= TICKS; tick++) {
        int y = TOP + HEIGHT - HEIGHT * tick / TICKS;
        fprintf(to,
                "<path d=\"M%d %dh%d\" stroke=\"#8884\"/>"
                "<text x=\"%d\" y=\"%d\" text-anchor=\"end\">%s</text>"
                "<text x=\"%d\" y=\"%d\" text-anchor=\"middle\">%s</text>\n",
                LEFT, y, WIDTH, LEFT - 6, y + 4,
                tw_size_format(story->top / TICKS * (uint64_t)tick).text,
                LEFT + WIDTH * tick / TICKS, TOP + HEIGHT + 20,
                duration_format(story->seconds * tick / TICKS).text);
    }
}

static void put_chart(const account *story, FILE *to) {
    fprintf(to, "<figure>\n<svg viewBox=\"0 0 %d %d\" role=\"img\" aria-label=\"%s over time\">\n",
            LEFT + WIDTH + 40, TOP + HEIGHT + 30, story->course_title);
    put_axes(story, to);
    for (kind i = 0; i < KIND_COUNT; i++) {
        put_band(story, i, to);
    }
    bool in_view = story->ceiling <= story->top;
    double y = in_view ? height_of(story, story->ceiling) : TOP;
    if (in_view) {
        fprintf(to,
                "<path d=\"M%d %.1fh%d\" stroke=\"#d63a3a\" stroke-width=\"2\" "
                "stroke-dasharray=\"8 4\"/>\n",
                LEFT, y, WIDTH);
    }
    fprintf(to, "<text class=\"bad\" x=\"%d\" y=\"%.1f\">limit %s%s</text>\n</svg>\n", LEFT + 4,
            y - 7, tw_size_format(story->ceiling).text, in_view ? "" : ", far above");
    fprintf(to, "<figcaption>Showing %s:", story->course_title);
    for (kind i = 0; i < KIND_COUNT; i++) {
        fprintf(to, " <span><i style=\"background: %s\"></i>%s</span>", colours[i], kind_names[i]);
    }
    fputs("</figcaption>\n</figure>\n", to);
}

static void put_row(const char *label, const char *text, FILE *to) {
    fprintf(to, "<tr><th>%s<td>", label);
    put_text(text, to);
    fputc('\n', to);
}

void page_print(const watch *run, const account *story, FILE *to) {
    fprintf(to, "%s<h1%s>%s</h1>\n<pre>", head, story->bad ? " class=\"bad\"" : "",
            story->headline);
    for (char **word = run->words; *word; word++) {
        put_text(*word, to);
        fputs(word[1] ? " " : "</pre>\n", to);
    }
    put_chart(story, to);
    fputs("<h2>Findings</h2>\n<table>\n", to);
    for (size_t i = 0; i < story->row_count; i++) {
        put_row(story->rows[i].label, story->rows[i].text, to);
    }
    fputs(run->event_count ? "</table>\n<h2>While it ran</h2>\n<table>\n" : "", to);
    for (size_t i = 0; i < run->event_count; i++) {
        put_row(duration_format(run->events[i].at).text, run->events[i].text, to);
    }
    char now[64];
    strftime(now, sizeof now, "%F %T %Z", localtime(&(time_t){time(NULL)}));
    fprintf(to, "</table>\n<footer>Written at %s by tensorweir %s.%s</footer>\n</html>\n", now,
            tw_version(),
            run->command.ended ? ""
                               : " It is rewritten every second: if that time is long past, the "
                                 "monitor was killed, and this is the last that it saw.");
}
