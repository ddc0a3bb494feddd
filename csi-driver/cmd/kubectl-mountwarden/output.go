// Tables and JSON. Sizes, ages and lists look as in the agent's own tables.

package main

import (
	"cmp"
	"encoding/json"
	"fmt"
	"strconv"
	"strings"
	"text/tabwriter"
	"time"
	"unicode"
)

const maxNamesShown = 3

// show prints the rows as JSON, or as a table whose titles are the words of header.
func show[T any](p *plugin, rows []T, header string, cells func(T) []string) error {
	if p.json {
		return json.NewEncoder(p.stdout).Encode(append([]T{}, rows...))
	}
	table := tabwriter.NewWriter(p.stdout, 0, 0, 2, ' ', 0)
	fmt.Fprintln(table, strings.ReplaceAll(header, " ", "\t"))
	for _, row := range rows {
		texts := cells(row)
		for i, text := range texts {
			texts[i] = cmp.Or(printable(text), "-")
		}
		fmt.Fprintln(table, strings.Join(texts, "\t"))
	}
	return table.Flush()
}

// printable escapes control characters, so that a caller's text cannot move the cursor or begin a row.
func printable(text string) string {
	var escaped strings.Builder
	for _, letter := range text {
		if unicode.IsControl(letter) {
			escaped.WriteString(strings.Trim(strconv.QuoteRune(letter), "'"))
		} else {
			escaped.WriteRune(letter)
		}
	}
	return escaped.String()
}

func showNames(names []string) string {
	if len(names) > maxNamesShown {
		return fmt.Sprintf("%s,+%d", strings.Join(names[:maxNamesShown], ","), len(names)-maxNamesShown)
	}
	return strings.Join(names, ",")
}

func showBytes(bytes uint64) string {
	size, suffix := float64(bytes), ""
	for _, larger := range []string{"Ki", "Mi", "Gi", "Ti"} {
		if size >= 1024 {
			size, suffix = size/1024, larger
		}
	}
	return strings.TrimSuffix(fmt.Sprintf("%.1f", size), ".0") + suffix
}

func showAge(age time.Duration) string {
	for i, length := range []time.Duration{24 * time.Hour, time.Hour, time.Minute} {
		if age >= 2*length {
			return fmt.Sprintf("%d%c", age/length, "dhm"[i])
		}
	}
	return fmt.Sprintf("%ds", max(age, 0)/time.Second)
}
