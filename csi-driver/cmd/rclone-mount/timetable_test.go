package main

import (
	"fmt"
	"os"
	"testing"
	"time"
)

func TestATimeTableKeepsItsLatestEntriesInAMebibyte(t *testing.T) {
	const written, kept = 60_000, 20_000
	path := t.TempDir() + "/times"
	table := openTimeTable(path)
	for number := range int64(written) {
		table.put(fmt.Sprint(number), time.Unix(-number, number))
	}
	table = openTimeTable(path)
	for number := int64(written - kept); number < written; number++ {
		if got, _ := table.get(fmt.Sprint(number)); !got.Equal(time.Unix(-number, number)) {
			t.Fatalf("entry %d is %v", number, got)
		}
	}
	if _, isKnown := table.get("0"); isKnown {
		t.Error("the oldest entry is still there")
	}
	if file, err := os.Stat(path); err != nil || file.Size() != 1<<20 {
		t.Errorf("the file is %v: %v", file, err)
	}
}
